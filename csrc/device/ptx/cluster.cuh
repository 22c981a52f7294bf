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

// Without making writes visible, and so without waiting for stores to global memory.
__device__ inline void meet_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
}

// At the barrier that lies in the same place in another block.
__device__ inline void arrive_in_block([[maybe_unused]] Barrier& barrier, [[maybe_unused]] int block) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at]; }" ::
          "r"(shared_address(&barrier)),
      "r"(block)
      : "memory");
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

__device__ inline float4 load_from_block([[maybe_unused]] SharedAddress address, [[maybe_unused]] int block) {
  float4 out = {};
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .b32 at; mapa.shared::cluster.u32 at, %4, %5; ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, "
      "[at]; }"
      : "=f"(out.x), "=f"(out.y), "=f"(out.z), "=f"(out.w)
      : "r"(address), "r"(block)
      : "memory");
#endif
  return out;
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
