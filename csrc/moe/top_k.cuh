// How a warp scores one token's experts, and chooses the best.
#pragma once

#include "device/memory.cuh"
#include "device/order.cuh"
#include "device/warp.cuh"
#include "moe/kernels.h"

namespace decodeops::moe {

constexpr uint32_t kOut = 0;  // The key of an expert that is absent, barred or already chosen

// The neighbouring experts in a lane's slots. The slots from `count` on are empty.
struct Run {
  int first, count;
};

template <int kSlots>
__device__ inline uint32_t largest_of(const uint32_t (&keys)[kSlots]) {
  uint32_t largest = kOut;
#pragma unroll
  for (const uint32_t key : keys) largest = max(largest, key);
  return largest;
}

// Turns a token's logits into scores.
struct Scorer {
  bool is_sigmoid;
  float largest = 0, inverse_sum = 1;

  __device__ float operator()(float logit) const {
    const float power = fast_exp2((logit - largest) * (is_sigmoid ? -kLog2E : kLog2E));
    return is_sigmoid ? __fdividef(1, 1 + power) : power * inverse_sum;
  }
};

template <int kSlots>
__device__ inline Scorer softmax_of(const RouteParams& call, Run run, const float (&logits)[kSlots],
                                    const uint32_t (&keys)[kSlots]) {
  Scorer score = {false, value_of_key(__reduce_max_sync(kAllLanes, largest_of(keys)))};
  if (call.renormalize && !call.bias.data) return score;  // The sum would cancel
  float sum = 0;
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) sum += slot < run.count ? score(logits[slot]) : 0;
  score.inverse_sum = __fdividef(1, sum_lanes(sum));
  return score;
}

// Takes the best expert out of the keys, the lowest among equals.
template <int kSlots>
__device__ inline int take_best(Run run, uint32_t (&keys)[kSlots]) {
  const uint32_t lane_best = largest_of(keys), best = __reduce_max_sync(kAllLanes, lane_best);
  int best_slot = 0;
#pragma unroll
  for (int slot = kSlots - 1; slot >= 0; --slot) best_slot = keys[slot] == lane_best ? slot : best_slot;
  const uint32_t candidate = run.first + best_slot;
  const int winner = ~__reduce_max_sync(kAllLanes, lane_best == best ? ~candidate : 0);
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) keys[slot] = run.first + slot == winner ? kOut : keys[slot];
  return winner;
}

// Lane j gets choice j, and the lanes after the last choice get `id`.
template <int kSlots>
__device__ inline int choose(const RouteParams& call, Run run, uint32_t (&keys)[kSlots], int id) {
#pragma unroll 1
  for (int choice = 0; choice < call.top_k; ++choice) {
    const int best = take_best(run, keys);
    if (lane_id() == choice) id = best;
  }
  return id;
}

// From the score of a lane's choice, which is 0 where it has none.
__device__ inline float share_of(const RouteParams& call, float score) {
  return call.renormalize ? __fdividef(score, sum_lanes(score) + 1e-20f) : score;
}

}  // namespace decodeops::moe
