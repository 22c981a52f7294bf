// Every block chooses the experts itself, from the router's logits. A math warp takes each token.
#pragma once

#include "layers/block.cuh"
#include "moe/top_k.cuh"

namespace decodeops::layers {

__device__ inline SharedAddress choice_at(const Step& step, int pair) {
  return shared_address(dynamic_shared()) + step.choices_offset + pair * sizeof(Choice);
}

// Only a warp that has work with the experts may wait, since any other could fall behind. A producer may have
// some in only every other layer, so layers take turns at two barriers.
__device__ inline void await_choices(int layer) { await(shared().routed[layer & 1], layer >> 1 & 1); }

__device__ inline int expert_of(const Step& step, int pair) {
  return attention::uniform(load_shared<Choice>(choice_at(step, pair)).expert);
}

// Lane j gets choice j. A lane looks at kSlots experts.
template <int kSlots>
__device__ inline Choice choose(const moe::RouteParams& routing, const uint4* row) {
  const bool has_experts = lane_id() * kSlots < routing.experts;  // Which come in whole tiles
  const moe::Run run = {lane_id() * kSlots, has_experts ? kSlots : 0};
  uint4 chunks[kSlots / 4];
  receive(chunks, row + run.first / 4, 1, run.count / 4);
  float logits[kSlots];
  memcpy(logits, chunks, sizeof(logits));
  uint32_t keys[kSlots];
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) keys[slot] = has_experts ? key_of_any(logits[slot]) : moe::kOut;
  const moe::Scorer score = moe::softmax_of(routing, run, logits, keys);
  const int expert = moe::choose(routing, run, keys, 0);
  float logit = 0;
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    const float theirs = from_lane(logits[slot], expert / kSlots);
    if (slot == expert % kSlots) logit = theirs;
  }
  return {expert, moe::share_of(routing, lane_id() < routing.top_k ? score(logit) : 0)};
}

// By a whole warp. Nobody would wait for a block without tiles, so that must read no exchange.
__device__ inline void route_token(const Step& step, int layer, int token) {
  const auto has_tiles = [](const Product& each) { return first_tile_of_block(each) < each.all_tiles; };
  if (!has_tiles(step.products[kGateUp]) && !has_tiles(step.products[kDown])) return;
  constexpr int kMostSlots = kMostExperts / kWarpSize;
  const moe::RouteParams& routing = step.routing;
  const uint4* row = step.set_of(layer) + step.logits_offset + token * routing.experts / 4;
  const Choice choice = routing.experts <= kMostExperts / 2 ? choose<kMostSlots / 2>(routing, row)
                                                            : choose<kMostSlots>(routing, row);
  if (lane_id() < routing.top_k) store_shared(choice_at(step, token * routing.top_k + lane_id()), choice);
  shared().routed[layer & 1].arrive();
}

}  // namespace decodeops::layers
