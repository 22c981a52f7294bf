// Inline PTX for products of 8-bit operands. The tests' emulator replaces this file with host models.
#pragma once

#include "device/ptx.cuh"

namespace decodeops {

// Copies 4 bytes to shared memory, or if they are not live writes zeros and reads nothing.
__device__ inline void copy_word_async(SharedAddress to, const void* from, bool is_live) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(is_live ? 4 : 0)
               : "memory");
}

// Four e4m3 values as two pairs of fp16, where kConvertsFp8. In C++ the upper pair would cost a shift.
__device__ inline uint2 convert_e4m3([[maybe_unused]] uint32_t word) {
  uint2 pairs = {};
#if __CUDA_ARCH__ >= 890
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, "
      "high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(word));
#endif
  return pairs;
}

// c[16 x 8] += a[16 x 32] * b[32 x 8]. The registers are as for `mma`, with four values in place of two.
__device__ inline void mma_int8(int (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

}  // namespace decodeops
