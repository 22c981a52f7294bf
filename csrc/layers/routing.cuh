// A warp that needs to know a pair's expert chooses the token's experts itself, from the router's logits.
#pragma once

#include "layers/block.cuh"
#include "moe/top_k.cuh"

namespace decodeops::layers {

// Lane j holds choice j of the token that was asked for last.
class Choices {
  static constexpr int kSlots = kMostExperts / kWarpSize;

 public:
  __device__ int expert(const Step& step, int layer, int pair) {
    const int token = step.top_k.divide(pair);
    if (layer * kMostTokens + token != known_) choose(step, step.set_of(layer), token);
    known_ = layer * kMostTokens + token;
    return from_lane(expert_, pair - token * step.top_k.value);
  }

  // After expert(), for the same pair.
  __device__ float weight(const Step& step, int pair) const {
    return from_lane(weight_, pair - step.top_k.divide(pair) * step.top_k.value);
  }

 private:
  __device__ void choose(const Step& step, const uint4* set, int token) {
    const moe::RouteParams& routing = step.routing;
    const moe::Run run = {lane_id() * kSlots, routing.experts - lane_id() * kSlots};
    const uint4* row = set + step.logits_offset + token * routing.experts / 4;
    uint4 chunks[kSlots / 4];
    receive(chunks, row + run.first / 4, 1, run.count / 4);
    float logits[kSlots];
    memcpy(logits, chunks, sizeof(logits));
    uint32_t keys[kSlots];
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot)
      keys[slot] = slot < run.count ? key_of_any(logits[slot]) : moe::kOut;
    const moe::Scorer score = moe::softmax_of(routing, run, logits, keys);
    expert_ = moe::choose(routing, run, keys, 0);
    float logit = 0;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const float theirs = from_lane(logits[slot], expert_ / kSlots);
      if (slot == expert_ % kSlots) logit = theirs;
    }
    weight_ = moe::share_of(routing, lane_id() < routing.top_k ? score(logit) : 0);
  }

  int known_ = -1, expert_ = 0;
  float weight_ = 0;
};

}  // namespace decodeops::layers
