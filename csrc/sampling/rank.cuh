// The order of a row's tokens, as integers: larger values first, and among equals the lowest index.
#pragma once

#include "device/order.cuh"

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

}  // namespace decodeops::sampling
