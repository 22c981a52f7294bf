// Accesses to data that is not needed again soon, and so should be the first to leave the caches. The tests'
// emulator replaces this file.
#pragma once

#include <cuda_runtime.h>

namespace decodeops {

__device__ inline float4 load_evict_first(const float* aligned) {
  return __ldcs(reinterpret_cast<const float4*>(aligned));
}

__device__ inline void store_evict_first(float* aligned, float4 x) {
  __stcs(reinterpret_cast<float4*>(aligned), x);
}

}  // namespace decodeops
