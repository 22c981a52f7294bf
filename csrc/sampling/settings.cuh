// A row's settings. They live in shared memory, since a full block has few registers to spare.
#pragma once

#include "device/memory.cuh"
#include "device/warp.cuh"
#include "sampling/kernels.h"

namespace decodeops::sampling {

struct Settings {
  uint2 seed, offset;
  int top_k;           // 0 if it keeps every token, and 1 for a greedy row
  float temperature;   // From 1e-30 to 1e30
  float top_p, min_p;  // From 0 to 1
};

__device__ inline int64_t load_setting(const Integers& source) {
  return source.values.data ? load_wide_index(source.values, blockIdx.x * source.stride) : 0;
}

// Four warps fetch a part each. The loads go through L1, or thousands of blocks would queue at one line of
// L2.
__device__ inline const Settings& share_settings(const FilterParams& params, Settings& shared) {
  if (threadIdx.x == 0) shared.seed = bits_as<uint2>(load_setting(params.seeds));
  if (threadIdx.x == kWarpSize) shared.offset = bits_as<uint2>(load_setting(params.offsets));
  if (threadIdx.x == 2 * kWarpSize) {
    const PendingFloat pending(params.temperature, blockIdx.x);
    const int64_t top_k = load_setting(params.top_k);
    const float temperature = pending.get(params.temperature, 1);
    shared.top_k = !(temperature > 0) ? 1 : top_k > 0 && top_k < params.columns ? static_cast<int>(top_k) : 0;
    shared.temperature = fminf(fmaxf(temperature, 1e-30f), 1e30f);
  }
  if (threadIdx.x == 3 * kWarpSize) {
    const PendingFloat min_p(params.min_p, blockIdx.x);
    const float top_p = load_float(params.top_p, blockIdx.x, 1);
    // A NaN turns its filter off. nvcc makes either clamp to [0, 1] a saturation, which takes NaN to 0.
    shared.top_p = top_p < 1 ? __saturatef(top_p) : 1;
    shared.min_p = __saturatef(min_p.get(params.min_p, 0));
  }
  __syncthreads();
  return shared;
}

}  // namespace decodeops::sampling
