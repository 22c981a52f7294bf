// Conversions between fp32 and the narrow formats, two values to a register.
#pragma once

#include "core/views.h"
#include "device/math.cuh"

namespace decodeops {

using bfloat16 = __nv_bfloat16;
using e4m3 = __nv_fp8_e4m3;
using e5m2 = __nv_fp8_e5m2;

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, half>;

template <class T>
using PairOf = std::conditional_t<kIsHalf<T>, half2, __nv_bfloat162>;

// Two copies of 2^exponent.
template <class T>
constexpr uint32_t pair_of_powers(int exponent) {
  return 0x10001u * (kIsHalf<T> ? (15 + exponent) << 10 : (127 + exponent) << 7);
}

template <class T>
__device__ inline uint32_t pack(float low, float high) {
  if constexpr (kIsHalf<T>) {
    return bits_as<uint32_t>(__floats2half2_rn(low, high));
  } else {
    return bits_as<uint32_t>(__floats2bfloat162_rn(low, high));
  }
}

template <class T>
__device__ inline float2 unpack(uint32_t pair) {
  if constexpr (kIsHalf<T>) {
    return __half22float2(bits_as<half2>(pair));
  } else {
    return {bits_as<float>(pair << 16), bits_as<float>(pair & 0xFFFF0000)};
  }
}

__device__ inline uint32_t pack(float low, float high, DType dtype) {
  return dtype == DType::f16 ? pack<half>(low, high) : pack<bfloat16>(low, high);
}

__device__ inline float2 unpack(uint32_t pair, DType dtype) {
  return dtype == DType::f16 ? unpack<half>(pair) : unpack<bfloat16>(pair);
}

template <class T>
__device__ inline uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  return bits_as<uint32_t>(__hfma2(bits_as<PairOf<T>>(a), bits_as<PairOf<T>>(b), bits_as<PairOf<T>>(c)));
}

template <class T>
__device__ inline uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return bits_as<uint32_t>(__hmul2(bits_as<PairOf<T>>(a), bits_as<PairOf<T>>(b)));
}

// Bytes kLow and kHigh of a word of FP8 values, as a pair of fp16. Both FP8 formats fit exactly.
template <class Fp8, int kLow, int kHigh>
__device__ inline uint32_t fp8_to_halves(uint32_t word) {
  if constexpr (std::is_same_v<Fp8, e5m2>) {
    return __byte_perm(word, 0, kHigh << 12 | 0x400 | kLow << 4 | 0x4);  // The upper half of an fp16
  } else if constexpr (!kConvertsFp8) {
    // Moved into fp16's fields, a value reads 2^8 too small. Only NaN's magnitude carries into the top bit.
    const uint32_t high_bytes = fp8_to_halves<e5m2, kLow, kHigh>(word),
                   magnitudes = (high_bytes & 0x7F007F00) >> 1;
    const uint32_t nan = (magnitudes + 0x00800080) & 0x40004000;
    return multiply_pairs<half>((high_bytes & 0x80008000) | magnitudes | nan, pair_of_powers<half>(8));
  } else {
    // The conversion reads either half of a register, so two calls share one permutation.
    constexpr bool kAdjacent = kHigh == kLow + 1;
    const uint2 pairs = convert_e4m3(kAdjacent ? word : __byte_perm(word, 0, 0x3120));
    return kLow == 0 ? pairs.x : pairs.y;
  }
}

// Eight e2m1 codes as the pairs 04 15 26 37. A code's three magnitude bits, moved to where T's exponent
// meets its mantissa, give its value times 2^-14 in fp16 and 2^-126 in bf16, subnormals included.
// Two codes at a time first get their signs at the right distance from their magnitudes.
template <class T>
__device__ inline void spread_e2m1(uint32_t (&pairs)[4], uint32_t codes) {
  if constexpr (kIsHalf<T>) {
    constexpr uint32_t kKeep = 0x8E008E00;
    const uint32_t even = select_bits(0x07070707, codes, codes << 3),
                   odd = select_bits(0x80808080, codes, codes >> 3);
    pairs[0] = even << 9 & kKeep, pairs[1] = odd << 8 & kKeep, pairs[2] = even << 1 & kKeep,
    pairs[3] = odd & kKeep;
  } else {
    constexpr uint32_t kKeep = 0x81C081C0;
    const uint32_t low = select_bits(0x00770077, codes, codes << 6),
                   high = select_bits(0x88008800, codes, codes >> 6);
    pairs[0] = low << 6 & kKeep, pairs[1] = low << 2 & kKeep, pairs[2] = high << 4 & kKeep,
    pairs[3] = high & kKeep;
  }
}

// Rounds to nearest and saturates.
__device__ inline uint32_t pack_fp8(float low, float high, DType dtype) {
  return dtype == DType::e4m3 ? __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3)
                              : __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E5M2);
}

}  // namespace decodeops
