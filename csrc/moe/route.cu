// moe_route. A warp takes a token and keeps its experts in registers, as integer keys, so that finding the
// best that is left takes two of the hardware's warp reductions.
#include "device/launch.cuh"
#include "device/memory.cuh"
#include "device/order.cuh"
#include "device/warp.cuh"
#include "moe/kernels.h"

namespace decodeops::moe {
namespace {

constexpr int kWarps = 4;
constexpr uint32_t kOut = 0;  // The key of an expert that is absent, barred or already chosen

// Each group of experts has lanes of its own, among which its experts are dealt out in turn.
struct Call : RouteParams {
  int group_size = 0;
  int lane_bits = 0;  // A group has 2^lane_bits lanes

  __device__ int group() const { return lane_id() >> lane_bits; }
  __device__ int place(int slot) const { return (slot << lane_bits) + (lane_id() & ((1 << lane_bits) - 1)); }
  __device__ int expert(int slot) const { return group() * group_size + place(slot); }
  __device__ bool is_live(int slot) const { return place(slot) < group_size; }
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
    const float power = fast_exp2((is_sigmoid ? -logit : logit - largest) * kLog2E);
    return is_sigmoid ? __fdividef(1, 1 + power) : power * inverse_sum;
  }
};

template <int kSlots>
__device__ inline Scorer softmax_of(const Call& call, const float (&logits)[kSlots],
                                    const uint32_t (&keys)[kSlots]) {
  Scorer score = {false, value_of_key(__reduce_max_sync(kAllLanes, largest_of(keys)))};
  if (call.renormalize && !call.bias.data) return score;  // The sum would cancel
  float sum = 0;
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) sum += call.is_live(slot) ? score(logits[slot]) : 0;
  score.inverse_sum = __fdividef(1, sum_lanes(sum));
  return score;
}

// The key of this lane's group: that of its best expert, or with a bias of the sum of its best two.
template <int kSlots>
__device__ inline uint32_t group_key(const Call& call, const uint32_t (&keys)[kSlots]) {
  uint32_t first = kOut, second = kOut;
  const auto admit = [&](uint32_t key) { second = max(second, min(first, key)), first = max(first, key); };
#pragma unroll
  for (const uint32_t key : keys) admit(key);
#pragma unroll 1
  for (int bit = 1; bit < 1 << call.lane_bits; bit *= 2) {
    const uint32_t other_first = __shfl_xor_sync(kAllLanes, first, bit);
    second = max(second, __shfl_xor_sync(kAllLanes, second, bit));
    admit(other_first);
  }
  return call.bias.data ? key_of_any(value_of_key(first) + value_of_key(second)) : first;
}

template <int kSlots>
__device__ inline void bar_lesser_groups(const Call& call, uint32_t (&keys)[kSlots]) {
  const uint32_t mine = group_key(call, keys);
  int ahead = 0;
#pragma unroll 8
  for (int group = 0; group < call.groups; ++group) {
    const uint32_t theirs = from_lane(mine, group << call.lane_bits);
    ahead += theirs > mine || (theirs == mine && group < call.group());
  }
#pragma unroll
  for (uint32_t& key : keys) key = ahead < call.top_groups ? key : kOut;
}

// Takes the best expert out of the keys, the lowest among equals.
template <int kSlots>
__device__ inline int take_best(const Call& call, uint32_t (&keys)[kSlots]) {
  const uint32_t lane_best = largest_of(keys);
  const uint32_t best = __reduce_max_sync(kAllLanes, lane_best);
  int candidate = 0;
#pragma unroll
  for (int slot = kSlots - 1; slot >= 0; --slot) candidate = keys[slot] == lane_best ? call.expert(slot) : candidate;
  const int winner = ~__reduce_max_sync(kAllLanes, lane_best == best ? ~static_cast<uint32_t>(candidate) : 0);
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) keys[slot] = call.expert(slot) == winner ? kOut : keys[slot];
  return winner;
}

template <int kSlots>
__global__ void __launch_bounds__(kWarps* kWarpSize) route_kernel(const __grid_constant__ Call call) {
  warm_parameters(call);
  const int64_t token = int64_t{blockIdx.x} * kWarps + warp_id();
  const Floats& row = call.logits.first_row;
  const int64_t row_offset = token * call.logits.row_stride;
  wait_for_prior_kernels();
  let_next_kernel_start();
  if (token >= call.tokens) return;

  PendingFloat pending_logits[kSlots], biases[kSlots];
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    const int expert = call.is_live(slot) ? call.expert(slot) : 0;
    pending_logits[slot] = PendingFloat(row, expert, row_offset);
    biases[slot] = PendingFloat(call.bias, expert);
  }

  // Without a bias the logits themselves are ranked, so that rounding a score cannot change a choice.
  float logits[kSlots];
  uint32_t keys[kSlots];
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    logits[slot] = pending_logits[slot].get(row, 0);
    keys[slot] = call.is_live(slot) ? key_of_any(logits[slot]) : kOut;
  }
  const Scorer score = call.sigmoid ? Scorer{true} : softmax_of(call, logits, keys);
  if (call.bias.data) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const float biased = score(logits[slot]) + biases[slot].get(call.bias, 0);
      keys[slot] = call.is_live(slot) ? key_of_any(biased) : kOut;
    }
  }
  if (call.top_groups < call.groups) bar_lesser_groups(call, keys);

  // Lane j ends with choice j, and the lanes after the last with the shared experts.
  int id = call.experts + lane_id() - call.top_k;
#pragma unroll 1
  for (int choice = 0; choice < call.top_k; ++choice) {
    const int best = take_best(call, keys);
    if (lane_id() == choice) id = best;
  }

  const bool is_routed = lane_id() < call.top_k;
  const float chosen = is_routed ? score(PendingFloat(row, id, row_offset).get(row, 0)) : 0;
  const float share = call.renormalize ? __fdividef(chosen, sum_lanes(chosen) + 1e-20f) : chosen;
  const int choices = call.top_k + call.shared_experts;
  if (lane_id() >= choices) return;
  call.ids[token * choices + lane_id()] = id;
  call.weights[token * choices + lane_id()] = is_routed ? share * call.scale : 1;
}

}  // namespace

void moe_route(const RouteParams& params, const Gpu& gpu) {
  Call call = {params, params.experts / params.groups};
  while (params.groups << call.lane_bits < kWarpSize) ++call.lane_bits;
  const LaunchShape shape = {dim3(static_cast<uint32_t>(ceil_div<int64_t>(params.tokens, kWarps))),
                             kWarps * kWarpSize};
  const int slots = ceil_div(params.experts, kWarpSize);
  if (slots <= 4) return launch<route_kernel<4>>(gpu, shape, call);
  if (slots <= 8) return launch<route_kernel<8>>(gpu, shape, call);
  if (slots <= 16) return launch<route_kernel<16>>(gpu, shape, call);
  launch<route_kernel<kMaxExperts / kWarpSize>>(gpu, shape, call);
}

}  // namespace decodeops::moe
