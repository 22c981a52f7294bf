// Shared memory, and the barriers at which a block's warps meet.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace decodeops {

__device__ inline char* dynamic_shared() {
  extern __shared__ __align__(1024) char bytes[];
  return bytes;
}

// Inner loops keep addresses in this form: half the registers of a pointer, and open to bit tricks.
using SharedAddress = uint32_t;

__device__ inline SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

__device__ inline void* shared_pointer(SharedAddress address) { return __cvta_shared_to_generic(address); }

template <class T = uint4>
__device__ inline T load_shared(SharedAddress address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

template <class T>
__device__ inline void store_shared(SharedAddress address, T value) {
  *static_cast<T*>(__cvta_shared_to_generic(address)) = value;
}

// Makes a thread's stores to shared memory visible to TMA and wgmma, from the next barrier on.
__device__ inline void fence_async_proxy() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// __syncthreads() for warps that reach it from different branches.
__device__ inline void sync_warps() { asm volatile("barrier.sync 0;" ::: "memory"); }

// __syncthreads() for a group of warps. Groups that meet at the same time need different ids, from 1 to 15.
__device__ inline void sync_group(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// sync_group() for warps in different branches. Some are only counted, and go on.
__device__ inline void arrive_at_group(int id, int threads) {
  asm volatile("barrier.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ inline void wait_at_group(int id, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// A barrier in shared memory that some warps arrive at and others wait for. Its phases alternate 0, 1.
struct alignas(8) Barrier {
  uint64_t state;

  __device__ void init_unfenced(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  __device__ void init(int arrivals) { init_unfenced(arrivals), fence_async_proxy(); }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  __device__ bool has_ended(int parity) {
    uint32_t done;
    asm volatile(
        "{ .reg .pred done; mbarrier.test_wait.parity.shared.b64 done, [%1], %2; selp.u32 %0, 1, 0, done; }"
        : "=r"(done)
        : "r"(shared_address(this)), "r"(parity)
        : "memory");
    return done;
  }

  // Returns once the phase with this parity has ended.
  __device__ void wait(int parity) {
#if __CUDA_ARCH__ >= 900
#define DECODEOPS_POLL "try_wait"
#else
#define DECODEOPS_POLL "test_wait"
#endif
    asm volatile("{ .reg .pred done; poll: mbarrier." DECODEOPS_POLL
                 ".parity.shared.b64 done, [%0], %1; @!done bra poll; }" ::"r"(shared_address(this)),
                 "r"(parity)
                 : "memory");
#undef DECODEOPS_POLL
  }
};

}  // namespace decodeops
