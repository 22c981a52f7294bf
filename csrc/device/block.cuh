// Reductions across a block.
#pragma once

#include "device/warp.cuh"

namespace decodeops {

// Gives every thread the whole block's result, from `of_lanes`, which gives every lane its warp's.
// `by_warp` is shared memory with a place for each warp, and `neutral` a value that changes no result.
template <class T, class OfLanes>
__device__ inline T reduce_block(T value, T neutral, void* by_warp, OfLanes of_lanes) {
  T* results = static_cast<T*>(by_warp);
  value = of_lanes(value);
  if (lane_id() == 0) results[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return of_lanes(lane_id() < warp_count() ? results[lane_id()] : neutral);
}

}  // namespace decodeops
