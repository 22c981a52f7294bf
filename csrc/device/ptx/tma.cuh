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

// A tile that is read once should be the first to leave L2.
__device__ inline void tma_load([[maybe_unused]] SharedAddress to, [[maybe_unused]] const TensorMap& map,
                                [[maybe_unused]] TileOrigin at, [[maybe_unused]] Barrier& landed,
                                [[maybe_unused]] bool is_read_once) {
#if __CUDA_ARCH__ >= 900
  uint64_t evict_first, evict_normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(evict_first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(evict_normal));
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(map.descriptor), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(&landed)),
      "l"(is_read_once ? evict_first : evict_normal)
      : "memory");
#endif
}

// To the same place, and the same barrier, in both blocks of a cluster of two.
__device__ inline void tma_multicast([[maybe_unused]] SharedAddress to, [[maybe_unused]] const TensorMap& map,
                                     [[maybe_unused]] TileOrigin at, [[maybe_unused]] Barrier& landed) {
#if __CUDA_ARCH__ == 900
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(map.descriptor), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(&landed)), "h"(uint16_t{3})
      : "memory");
#endif
}

}  // namespace decodeops
