// For a kernel that runs many algorithms in one loop. The compiler would hoist all that follows from the
// thread index out of that loop, and spill it. So here each use reads the index anew. Include this before
// anything else.
#pragma once

#ifdef __CUDA_ARCH__
#include <cuda_runtime.h>

namespace decodeops {

// Of a block of one dimension.
__device__ inline uint3 fresh_thread_index() {
  unsigned x;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(x));
  return {x, 0, 0};
}

}  // namespace decodeops

#define threadIdx (::decodeops::fresh_thread_index())
#endif
