// Signals between GPUs, through memory that both have mapped. The tests' emulator replaces this file.
#pragma once

#include <cstdint>

namespace decodeops {

// Whoever acquires this value also sees what this thread, and those that it has met at a barrier, wrote
// before.
__device__ inline void release_to_peers(uint64_t* word, uint64_t value) {
  asm volatile("st.release.sys.global.b64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

__device__ inline uint64_t acquire_from_peers(const uint64_t* word) {
  uint64_t value;
  asm volatile("ld.acquire.sys.global.b64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

// Wall time, which also passes while another process has the GPU.
__device__ inline int64_t nanoseconds() {
  int64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

}  // namespace decodeops
