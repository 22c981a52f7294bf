// For kernels whose warpgroups have different jobs. The tests' emulator replaces this file.
#pragma once

#include "device/ptx.cuh"

namespace decodeops {

// Arrives at the barrier once all of this thread's asynchronous copies so far have landed. Does not wait.
__device__ inline void arrive_after_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// A warpgroup that was launched with kFrom registers a thread hands some back, or waits for those that
// others hand back. Without this instruction every warpgroup keeps kFrom, and spills what does not fit.
template <int kFrom, int kTo>
__device__ inline void change_registers() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if constexpr (kTo < kFrom) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kTo));
  if constexpr (kTo > kFrom) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kTo));
#endif
}

}  // namespace decodeops
