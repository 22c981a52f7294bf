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
  return load_shared<int>(choice_at(step, pair) + offsetof(Choice, expert));
}

struct MatrixTile {
  int pair, tile;
};

// Where one of a sweep's tiles lies. Without experts its pair is 0.
__device__ inline MatrixTile locate(const Step& step, const Product& product, const Sweep& sweep, int index) {
  const int tile = sweep.first_tile + index * product.tile_step, choice = product.matrix_tiles.divide(tile);
  return {sweep.token * step.top_k.value + choice, tile - choice * product.matrix_tiles.value};
}

// moe::choose() with one reduction for each choice, not two. A key's last bits give way to its expert, so
// logits that agree in their first 24 bits tie. All keys then differ, and the best below the last choice is
// the largest once that is taken off.
template <int kSlots>
__device__ inline int choose_among(const moe::RouteParams& routing, moe::Run run,
                                   const uint32_t (&exact)[kSlots]) {
  uint32_t keys[kSlots];
  constexpr uint32_t kIndexBits = kMostExperts - 1;
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) keys[slot] = (exact[slot] | kIndexBits) - (run.first + slot);
  uint32_t last = 0, own = kIndexBits;
#pragma unroll 1
  for (int choice = 0; choice < routing.top_k; ++choice) {
    uint32_t largest = 0;
#pragma unroll
    for (const uint32_t key : keys) largest = max(largest, key - last);
    last += __reduce_max_sync(kAllLanes, largest);
    if (lane_id() == choice) own = last;
  }
  return ~own & kIndexBits;
}

// A lane looks at kSlots experts, and lane j stores choice j. The producers need not wait for its weight.
template <int kSlots>
__device__ inline void choose(const Step& step, int layer, int token) {
  const moe::RouteParams& routing = step.routing;
  const uint4* row = step.set_of(layer) + step.logits_offset + token * routing.experts / 4;
  const SharedAddress to = pinned(choice_at(step, token * routing.top_k + lane_id()));
  const bool has_choice = lane_id() < routing.top_k;
  const bool has_experts = lane_id() * kSlots < routing.experts;  // Which come in whole tiles
  const moe::Run run = {lane_id() * kSlots, has_experts ? kSlots : 0};
  uint4 chunks[kSlots / 4];
  receive(chunks, row + run.first / 4, 1, run.count / 4);
  float logits[kSlots];
  memcpy(logits, chunks, sizeof(logits));
  uint32_t keys[kSlots];
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) keys[slot] = has_experts ? key_of_any(logits[slot]) : moe::kOut;
  const int expert = choose_among(routing, run, keys);
  if (has_choice) store_shared(to + offsetof(Choice, expert), expert);
  shared().routed[layer & 1].arrive();

  const moe::Scorer score = moe::softmax_of(routing, run, logits, keys);
  float logit = 0;
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    const float theirs = from_lane(logits[slot], expert / kSlots);
    if (slot == expert % kSlots) logit = theirs;
  }
  const float weight = moe::share_of(routing, has_choice ? score(logit) : 0);
  if (has_choice) store_shared(to + offsetof(Choice, weight), weight);
  shared().weighed[layer & 1].arrive();
}

// By a whole warp. Nobody would wait for a block without tiles, so that must read no exchange.
__device__ inline void route_token(const Step& step, int layer, int token) {
  const auto has_tiles = [](const Product& each) { return first_tile_of_block(each) < each.all_tiles; };
  if (!has_tiles(step.products[kGateUp]) && !has_tiles(step.products[kDown])) return;
  constexpr int kMostSlots = kMostExperts / kWarpSize;
  step.routing.experts <= kMostExperts / 2 ? choose<kMostSlots / 2>(step, layer, token)
                                           : choose<kMostSlots>(step, layer, token);
}

}  // namespace decodeops::layers
