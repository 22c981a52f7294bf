// The order of a row's tokens, as integers: larger values first, and among equals the lowest index.
#pragma once

#include "device/order.cuh"
#include "device/warp.cuh"

namespace decodeops::sampling {

// A key above the complement of an index. No two tokens tie, so "all from this rank up" can name any top set.
using Rank = unsigned long long;

__device__ inline Rank rank_of(float value, uint32_t index) { return Rank{key_of(value)} << 32 | ~index; }

__device__ inline Rank rank_of_any(float value, uint32_t index) {
  return Rank{key_of_any(value)} << 32 | ~index;
}

// Below every token that has this value, and above every smaller one.
__device__ inline Rank floor_of(float value) { return rank_of(value, ~0u); }

__device__ inline float value_of(Rank rank) { return value_of_key(static_cast<uint32_t>(rank >> 32)); }
__device__ inline int32_t index_of(Rank rank) { return static_cast<int32_t>(~rank); }

// rank_of(value, index) >= floor, in half the instructions.
__device__ inline bool reaches(float value, uint32_t index, Rank floor) {
  const bool wins_tie = index <= static_cast<uint32_t>(index_of(floor));
  return (value > value_of(floor)) | (wins_tie & (value == value_of(floor)));
}

// Two hardware reductions take the place of ten shuffles.
__device__ inline Rank best_of_lanes(Rank rank) {
  const uint32_t key = rank >> 32, best_key = __reduce_max_sync(kAllLanes, key);
  return Rank{best_key} << 32 |
         __reduce_max_sync(kAllLanes, key == best_key ? static_cast<uint32_t>(rank) : 0);
}

}  // namespace decodeops::sampling
