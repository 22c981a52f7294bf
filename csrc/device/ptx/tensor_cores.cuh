// One warp's matrix products, and the loads of their operands.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "device/ptx/shared.cuh"

namespace decodeops {

// Loads four 8 x 8 matrices of 16-bit elements. Lane 8i + r gives the address of row r of matrix i.
__device__ inline void load_matrices(uint32_t (&out)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(row)
               : "memory");
}

__device__ inline void load_matrices_transposed(uint32_t (&out)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(row)
               : "memory");
}

__device__ inline uint32_t transpose_matrix(uint32_t pair) {
  uint32_t out;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(out) : "r"(pair));
  return out;
}

// Lanes 0 to 15 give their rows.
__device__ inline void load_two_matrices(uint32_t (&out)[2], SharedAddress row, bool transposes) {
#define DECODEOPS_LOAD_TWO(kind)                                                  \
  asm volatile("ldmatrix.sync.aligned.m8n8.x2" kind ".shared.b16 {%0, %1}, [%2];" \
               : "=r"(out[0]), "=r"(out[1])                                       \
               : "r"(row)                                                         \
               : "memory")
  if (transposes) DECODEOPS_LOAD_TWO(".trans");
  if (!transposes) DECODEOPS_LOAD_TWO("");
#undef DECODEOPS_LOAD_TWO
}

// Its inverse.
__device__ inline void store_two_matrices(SharedAddress row, const uint32_t (&pairs)[2], bool transposes) {
#if __CUDA_ARCH__ >= 900
#define DECODEOPS_STORE_TWO(kind)                                                                            \
  asm volatile("stmatrix.sync.aligned.m8n8.x2" kind ".shared.b16 [%0], {%1, %2};" ::"r"(row), "r"(pairs[0]), \
               "r"(pairs[1])                                                                                 \
               : "memory")
  if (transposes) DECODEOPS_STORE_TWO(".trans");
  if (!transposes) DECODEOPS_STORE_TWO("");
#undef DECODEOPS_STORE_TWO
#else
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 2; ++i)
    store_shared(__shfl_sync(~0u, row, 8 * i + lane / 4) + lane % 4 * 4,
                 transposes ? transpose_matrix(pairs[i]) : pairs[i]);
#endif
}

// c[16 x 8] += a[16 x 16] * b[16 x 8], for T = half or nv_bfloat16.
template <class T>
__device__ inline void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define DECODEOPS_MMA(type)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, half>) {
    DECODEOPS_MMA("f16");
  } else {
    DECODEOPS_MMA("bf16");
  }
#undef DECODEOPS_MMA
}

// c[16 x 8] += a[16 x 32] * b[32 x 8]. The registers are the same, with four values in place of two.
template <class T>
__device__ inline void mma(int (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  static_assert(std::is_same_v<T, int8_t>);
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

}  // namespace decodeops
