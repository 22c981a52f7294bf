// The tensor memory accelerator, on Hopper. device/tile_copy.cuh has the copy that runs on every GPU.
#pragma once

#include "core/tensor_map.h"
#include "device/ptx/shared.cuh"

namespace decodeops {

// NVIDIA lists stray accesses through the maps of small strided tensors as a fault of Blackwell's drivers.
#if __CUDA_ARCH__ == 900
__device__ constexpr bool has_tma() { return true; }
#else
__device__ constexpr bool has_tma() { return false; }
#endif

// A tile's first byte, row and matrix.
using TileOrigin = int3;

__device__ inline void prefetch_descriptor([[maybe_unused]] const TensorMap& map) {
#if __CUDA_ARCH__ >= 900
  asm volatile("prefetch.tensormap [%0];" ::"l"(map.descriptor) : "memory");
#endif
}

// Arrives at the barrier, whose phase then also waits for so many bytes of tma_load().
__device__ inline void arrive_expecting([[maybe_unused]] Barrier& barrier, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
               : "memory");
#endif
}

// The next two are called by a whole warp, of which one lane acts. Electing it, unlike a test of the lane,
// lets the compiler keep the operands in uniform registers.
#define DECODEOPS_BY_ONE_LANE(instruction) \
  "{ .reg .pred mine; elect.sync _|mine, 0xFFFFFFFF; @mine " instruction "; }"

__device__ inline void expect_tiles([[maybe_unused]] Barrier& barrier, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ == 900
  asm volatile(DECODEOPS_BY_ONE_LANE("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1")::"r"(
                   shared_address(&barrier)),
               "r"(bytes)
               : "memory");
#endif
}

// Of one box. With kMulticast it goes to the same place, and the same barrier, in both blocks of the cluster.
template <bool kMulticast>
__device__ inline void tma_load([[maybe_unused]] SharedAddress to, [[maybe_unused]] const TensorMap& map,
                                [[maybe_unused]] TileOrigin at, [[maybe_unused]] Barrier& landed,
                                [[maybe_unused]] uint64_t policy) {
#if __CUDA_ARCH__ == 900
#define DECODEOPS_TMA_LOAD(kind, blocks)                                                               \
  asm volatile(DECODEOPS_BY_ONE_LANE(                                                                  \
                   "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes" kind  \
                   ".L2::cache_hint [%0], [%1, {%2, %3, 0, %4, %5}], [%6], " blocks "%7")::"r"(to),    \
               "l"(map.descriptor), "r"(at.x), "r"(at.y >> map.row_shift), "r"(at.y >> map.run_shift), \
               "r"(at.z), "r"(shared_address(&landed)), "l"(policy)                                    \
               : "memory")
  if constexpr (kMulticast) {
    DECODEOPS_TMA_LOAD(".multicast::cluster", "3, ");
  } else {
    DECODEOPS_TMA_LOAD("", "");
  }
#undef DECODEOPS_TMA_LOAD
#endif
}

#undef DECODEOPS_BY_ONE_LANE

}  // namespace decodeops
