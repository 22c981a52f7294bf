// Clusters: blocks that run at the same time and can reach each other's shared memory. Launchers ask for none
// before Hopper.
#pragma once

#include "device/ptx/shared.cuh"

namespace decodeops {

__device__ inline void sync_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
}

// The two halves of meet_cluster().
__device__ inline void arrive_at_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

__device__ inline void wait_for_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

// sync_cluster() without making writes visible, and so without waiting for stores to global memory.
__device__ inline void meet_cluster() { arrive_at_cluster(), wait_for_cluster(); }

// The same place in a block of the cluster. Without clusters, a block is the only one of its own.
__device__ inline SharedAddress in_block(SharedAddress address, [[maybe_unused]] int block) {
#if __CUDA_ARCH__ >= 900
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
#endif
  return address;
}

// By a whole warp, which arrives once: at the barrier, and if asked at one that in_block() has found too.
__device__ inline void arrive_as_warp(Barrier& barrier, [[maybe_unused]] SharedAddress other,
                                      [[maybe_unused]] bool at_both) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .pred mine, both; elect.sync _|mine, 0xFFFFFFFF; setp.ne.and.u32 both, %2, 0, mine; "
      "@mine mbarrier.arrive.shared.b64 _, [%0]; @both mbarrier.arrive.shared::cluster.b64 _, [%1]; }" ::"r"(
          shared_address(&barrier)),
      "r"(other), "r"(uint32_t{at_both})
      : "memory");
#else
  __syncwarp();
  if (threadIdx.x % 32 == 0) barrier.arrive();
#endif
}

__device__ inline void store_to_block([[maybe_unused]] SharedAddress address, [[maybe_unused]] int block,
                                      [[maybe_unused]] float4 x) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; st.shared::cluster.v4.f32 [at], {%2, %3, %4, "
      "%5}; }" ::"r"(address),
      "r"(block), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w)
      : "memory");
#endif
}

// Makes the barriers that this thread has initialised visible to the cluster, from the next meeting on.
__device__ inline void fence_barrier_init() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

// Stores a word in a block, and counts its 8 bytes at that block's barrier. It needs no fence, unlike
// sync_cluster().
__device__ inline void send_to_block([[maybe_unused]] SharedAddress address, [[maybe_unused]] int block,
                                     [[maybe_unused]] uint64_t word, [[maybe_unused]] Barrier& landed) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .b32 at, landed; mapa.shared::cluster.u32 at, %0, %1; mapa.shared::cluster.u32 landed, %3, %1; "
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [at], %2, [landed]; }" ::"r"(address),
      "r"(block), "l"(word), "r"(shared_address(&landed))
      : "memory");
#endif
}

// The same for 16 bytes.
__device__ inline void send_to_block([[maybe_unused]] SharedAddress address, [[maybe_unused]] int block,
                                     [[maybe_unused]] float4 x, [[maybe_unused]] Barrier& landed) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
          in_block(address, block)),
      "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w), "r"(in_block(shared_address(&landed), block))
      : "memory");
#endif
}

__device__ inline uint64_t load_word_from_block([[maybe_unused]] SharedAddress address,
                                                [[maybe_unused]] int block) {
  uint64_t out = 0;
#if __CUDA_ARCH__ >= 900
  asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %1, %2; ld.shared::cluster.b64 %0, [at]; }"
               : "=l"(out)
               : "r"(address), "r"(block)
               : "memory");
#endif
  return out;
}

}  // namespace decodeops
