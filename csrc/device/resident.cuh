// The inline PTX of a kernel whose blocks are all resident, and wait for each other. The tests' emulator
// replaces this file.
#pragma once

#include "device/ptx.cuh"

namespace decodeops {

// By a whole warp, until the condition holds in every lane. The vote lets the compiler see that the warp
// stays together, so that it can keep a caller's state in uniform registers.
//
// Tries are counted rather than time, which also passes while another process has the GPU. They last seconds.
// Only a fault can use them up, and it then ends the kernel with an error.
template <class Condition>
__device__ inline void wait_until(Condition holds) {
#pragma unroll 1
  for (int tries = 1 << 25; !__all_sync(~0u, holds());) {
    if (--tries == 0) __trap();
  }
}

// Whether the phase with this parity has ended. It may wait a little for that.
__device__ inline bool has_ended([[maybe_unused]] Barrier& barrier, [[maybe_unused]] int parity) {
  uint32_t ended = 0;
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .pred done; mbarrier.try_wait.parity.shared.b64 done, [%1], %2; selp.b32 %0, 1, 0, done; }"
      : "=r"(ended)
      : "r"(shared_address(&barrier)), "r"(parity)
      : "memory");
#endif
  return ended;
}

__device__ inline void arrive_times([[maybe_unused]] Barrier& barrier, [[maybe_unused]] int count) {
#if __CUDA_ARCH__ >= 900
  asm volatile("mbarrier.arrive.shared.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(count)
               : "memory");
#endif
}

// True in one lane of a warp. Unlike a test of the lane, it lets TMA's operands stay in uniform registers.
__device__ inline bool is_elected() {
  uint32_t elected = 0;
#if __CUDA_ARCH__ >= 900
  asm volatile("{ .reg .pred own; elect.sync _|own, 0xffffffff; selp.b32 %0, 1, 0, own; }" : "=r"(elected));
#endif
  return elected;
}

// These two move 16 bytes as one, through L2.
__device__ inline uint4 load_relaxed(const uint4* global) {
  uint4 x;
  asm volatile(
      "{ .reg .b128 all; .reg .b64 low, high; ld.relaxed.gpu.global.b128 all, [%4]; mov.b128 {low, high}, "
      "all; "
      "mov.b64 {%0, %1}, low; mov.b64 {%2, %3}, high; }"
      : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
      : "l"(global)
      : "memory");
  return x;
}

__device__ inline void store_relaxed(uint4* global, uint4 x) {
  asm volatile(
      "{ .reg .b128 all; .reg .b64 low, high; mov.b64 low, {%1, %2}; mov.b64 high, {%3, %4}; "
      "mov.b128 all, {low, high}; st.relaxed.gpu.global.b128 [%0], all; }" ::"l"(global),
      "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w)
      : "memory");
}

// All blocks see this thread's earlier stores before its later ones.
__device__ inline void fence_grid() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// TMA's copy of a run of bytes that is read once. Addresses and length are multiples of 16.
__device__ inline void bulk_load([[maybe_unused]] SharedAddress to, [[maybe_unused]] const void* from,
                                 [[maybe_unused]] int bytes, [[maybe_unused]] Barrier& landed) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(shared_address(&landed)), "l"(eviction_policy(true))
      : "memory");
#endif
}

}  // namespace decodeops
