// What a thread keeps in registers, and how many it has.
#pragma once

#include <cstdint>

namespace decodeops {

// Keeps a value in its register. The compiler would rather derive it from the thread index again in every
// iteration of a loop.
__device__ inline uint32_t pinned(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <class T>
__device__ inline T* pinned(T* global) {
  asm volatile("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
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
