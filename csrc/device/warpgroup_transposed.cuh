// A warpgroup's product with a B operand that has a row for each k, as the values of attention do.
#pragma once

#include "device/warpgroup.cuh"

namespace decodeops {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// clang-format off
#define DECODEOPS_TRANSPOSED_WGMMA_OF(type, n, registers, inputs)                                         \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                            \
               " {" DECODEOPS_R##registers "}, " inputs ", 1, 1, 1, 1;"                                   \
               : DECODEOPS_D##registers(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b) : "memory")
#define DECODEOPS_TRANSPOSED_WGMMA(n, registers, inputs)                                                  \
  if constexpr (kBands * 8 == n && kIsHalf<T>) DECODEOPS_TRANSPOSED_WGMMA_OF("f16", n, registers, inputs); \
  if constexpr (kBands * 8 == n && !kIsHalf<T>) DECODEOPS_TRANSPOSED_WGMMA_OF("bf16", n, registers, inputs)
// clang-format on

template <class T, int kBands>
__device__ inline void transposed_wgmma(float (&d)[kBands][4], const uint32_t (&a)[4], uint64_t b) {
  static_assert(kBands == 8 || kBands == 16);
  DECODEOPS_TRANSPOSED_WGMMA(64, 32, "{%32, %33, %34, %35}, %36");
  DECODEOPS_TRANSPOSED_WGMMA(128, 64, "{%64, %65, %66, %67}, %68");
}

#endif

// Starts d += a * b, which finish_product() ends. a and d are as in start_product(). Each slab of b holds 64
// of its columns, and has a row for each of the 16 * kSteps values of k.
template <class T, int kBands, int kSteps>
__device__ inline void start_transposed_product(float (&d)[kBands][4], uint32_t (&a)[kSteps][4],
                                                SharedAddress b) {
  constexpr int kStepBytes = 16 * 128, kSlabBytes = kSteps * kStepBytes;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // The swizzle, the distance between two groups of 8 rows, and that between two slabs.
  constexpr uint64_t kLayout = uint64_t{1} << 62 | uint64_t{1024 / 16} << 32 | kSlabBytes / 16 << 16;
  const uint64_t origin = kLayout | (b & 0x3FFFF) / 16;
#pragma unroll
  for (int i = 0; i < 4 * kSteps; ++i) asm volatile("" : "+r"(a[i / 4][i % 4]));
#pragma unroll
  for (int i = 0; i < 4 * kBands; ++i) asm volatile("" : "+f"(d[i / 4][i % 4]));
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int i = 0; i < kSteps; ++i) transposed_wgmma<T>(d, a[i], origin + i * kStepBytes / 16);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
#else
#pragma unroll
  for (int i = 0; i < kSteps; ++i) {
#pragma unroll
    for (int band = 0; band < kBands; band += 2) {
      const SharedAddress step =
          b + Slab::transposed_operand_offset() + band / 8 * kSlabBytes + i * kStepBytes;
      uint32_t columns[4];
      load_matrices_transposed(columns, Slab::skip_chunks(step, band % 8));
      mma<T>(d[band], a[i], columns[0], columns[2]);
      mma<T>(d[band + 1], a[i], columns[1], columns[3]);
    }
  }
#endif
}

}  // namespace decodeops
