// Asynchronous copies to shared memory.
#pragma once

#include "device/ptx/shared.cuh"

namespace decodeops {

// Copies the first `live_bytes` of 16, and writes zeros for the rest.
__device__ inline void copy_some_async(SharedAddress to, const void* from, int live_bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(live_bytes)
               : "memory");
}

// For 16 bytes that are read only once, and so should be the first to leave L2.
// ptxas 13.0 miscompiles this if it can see that a part of `to` is the same for the whole warp.
__device__ inline void stream_async(SharedAddress to, const void* from, bool is_live) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from),
               "r"(is_live ? 16 : 0), "l"(policy)
               : "memory");
}

// For a kernel that learns only at run time whether its bytes are read once.
__device__ inline uint64_t eviction_policy(bool is_read_once) {
  uint64_t evict_first, usual;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(evict_first));
#if __CUDA_ARCH__ == 900
  // What an access without a hint has. Under evict_normal, neighbours' requests for one line are not merged.
  usual = uint64_t{1} << 60;
#else
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(usual));
#endif
  return is_read_once ? evict_first : usual;
}

// stream_async() under such a policy, with the same caveat.
__device__ inline void copy_async_under(uint64_t policy, SharedAddress to, const void* from, bool is_live) {
  asm volatile(
      "{ .reg .pred is_dead; setp.eq.u32 is_dead, %2, 0; "
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, is_dead, %3; }" ::"r"(to),
      "l"(from), "r"(uint32_t{is_live}), "l"(policy)
      : "memory");
}

// Copies 4, 8 or 16 bytes, or if they are not live writes zeros and reads nothing.
template <int kBytes>
__device__ inline void copy_async(SharedAddress to, const void* from, bool is_live = true) {
  if constexpr (kBytes == 16) {
    copy_some_async(to, from, is_live ? 16 : 0);
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes),
                 "r"(is_live ? kBytes : 0)
                 : "memory");
  }
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's newest kPending committed groups.
template <int kPending>
__device__ inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Arrives at the barrier once all of this thread's asynchronous copies so far have landed. Does not wait.
__device__ inline void arrive_after_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

}  // namespace decodeops
