// Hints for the caches.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace decodeops {

// Touches every cache line of a kernel's parameters, whose first use would otherwise stall for a trip to L2.
template <class Params>
__device__ inline void warm_parameters(const Params& params) {
  uint32_t mixed = 0;
#pragma unroll
  for (size_t word = 0; word < sizeof(Params) / 4; word += 16)
    mixed ^= reinterpret_cast<const uint32_t*>(&params)[word];
  if (mixed == 1) __nanosleep(0);  // A use that the compiler cannot drop
}

// L2 is where writes become visible, so a prefetch can never make a later read stale.
__device__ inline void prefetch_line(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// For data that is not needed again soon, and so should be the first to leave the caches.
__device__ inline float4 load_evict_first(const float* aligned) {
  return __ldcs(reinterpret_cast<const float4*>(aligned));
}

__device__ inline void store_evict_first(float* aligned, float4 x) {
  __stcs(reinterpret_cast<float4*>(aligned), x);
}

}  // namespace decodeops
