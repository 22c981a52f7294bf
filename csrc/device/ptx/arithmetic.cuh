// Instructions that the compiler would not choose by itself.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>

namespace decodeops {

// Any function of three bit vectors in one instruction. Left alone, the compiler spends two where two
// operands are constants. kTable is the function's value at (0xF0, 0xCC, 0xAA).
template <int kTable>
__device__ inline uint32_t logic3(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t out;
  asm("lop3.b32 %0, %1, %2, %3, %4;" : "=r"(out) : "r"(a), "r"(b), "r"(c), "n"(kTable));
  return out;
}

// Unlike fmaxf, it gives NaN if either is.
__device__ inline float max_or_nan(float a, float b) {
  float out;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(out) : "f"(a), "f"(b));
  return out;
}

// Within two ulps; results below the normal range become 0.
__device__ inline float fast_exp2(float x) {
  float out;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(out) : "f"(x));
  return out;
}

// Within 2^-22 near 1, and two ulps elsewhere; arguments below the normal range count as 0.
__device__ inline float fast_log2(float x) {
  float out;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(out) : "f"(x));
  return out;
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

}  // namespace decodeops
