// A kernel may start while the one before it still runs.
#pragma once

#include <cstdint>

namespace decodeops {

// Returns once the kernels before this one have finished and their writes are visible.
__device__ inline void wait_for_prior_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace decodeops
