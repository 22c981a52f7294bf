// A thread's place in its warp, and reductions across a warp.
#pragma once

#include "device/ptx.cuh"

namespace decodeops {

constexpr int kWarpSize = 32;
constexpr uint32_t kAllLanes = 0xFFFFFFFF;

__device__ inline int lane_id() { return threadIdx.x % kWarpSize; }
__device__ inline int warp_count() { return blockDim.x / kWarpSize; }

template <class T>
__device__ inline T from_lane(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

// The shuffle tells the compiler that all lanes agree, so that what follows can use uniform registers.
__device__ inline int warp_id() { return from_lane<int>(threadIdx.x / kWarpSize, 0); }

// In an MMA result, a lane holds rows quad_id() and quad_id() + 8 of columns 2 * quad_lane() and the next.
__device__ inline int quad_id() { return lane_id() / 4; }
__device__ inline int quad_lane() { return lane_id() % 4; }

// Combines the lanes that differ only in the lane-id bits from kFirstBit up to, but without, kEndBit.
template <int kFirstBit = 1, int kEndBit = kWarpSize, class T, class Combine>
__device__ inline T reduce_lanes(T value, Combine combine) {
#pragma unroll
  for (int bit = kFirstBit; bit < kEndBit; bit *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, bit));
  }
  return value;
}

template <int kFirstBit = 1, int kEndBit = kWarpSize, class T>
__device__ inline T sum_lanes(T value) {
  return reduce_lanes<kFirstBit, kEndBit>(value, [](T a, T b) { return a + b; });
}

// Ignores NaN.
template <int kFirstBit = 1, int kEndBit = kWarpSize, class T>
__device__ inline T max_lanes(T value) {
  return reduce_lanes<kFirstBit, kEndBit>(value, [](T a, T b) { return max(a, b); });
}

template <class T>
__device__ inline T inclusive_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_id() >= distance) value += earlier;
  }
  return value;
}

}  // namespace decodeops
