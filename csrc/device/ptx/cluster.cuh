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

// Stores that one block sends to another, which waits for just them and not for the whole cluster.

// One thread of the receiver calls it, and the cluster must meet before anything is sent. The barrier's first
// phase ends when so many values have landed.
__device__ inline void expect_from_cluster([[maybe_unused]] Barrier& landed, [[maybe_unused]] int values) {
#if __CUDA_ARCH__ >= 900
  // Not Barrier::init, whose fence for bulk copies would wait for the loads in flight.
  asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(shared_address(&landed)) : "memory");
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(
                   shared_address(&landed)),
               "r"(16 * values)
               : "memory");
#endif
}

// The address and the barrier are the receiver's, at the places that they have in the sender.
__device__ inline void send_to_block([[maybe_unused]] SharedAddress address, [[maybe_unused]] int block,
                                     [[maybe_unused]] float4 x, [[maybe_unused]] Barrier& landed) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .b32 at, barrier; mapa.shared::cluster.u32 at, %0, %2; mapa.shared::cluster.u32 barrier, %1, "
      "%2; "
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [at], {%3, %4, %5, %6}, [barrier]; "
      "}" ::"r"(address),
      "r"(shared_address(&landed)), "r"(block), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w)
      : "memory");
#endif
}

}  // namespace decodeops
