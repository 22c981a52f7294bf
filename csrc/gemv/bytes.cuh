// How FP8 and INT8 values become 16-bit MMA operands. Every one of them is exact in fp16 and in bf16.
#pragma once

#include "gemv/formats.cuh"

namespace decodeops::gemv {

// A word's four values as two pairs of T, in their own order.
template <class T, DType kType>
__device__ inline uint2 widen(uint32_t word) {
  if constexpr (!kIsHalf<T>) {
    const uint2 halves = widen<half, kType>(word);
    const float2 low = unpack<half>(halves.x), high = unpack<half>(halves.y);
    return {pack<T>(low.x, low.y), pack<T>(high.x, high.y)};
  } else if constexpr (kType == DType::i8) {
    // With its sign bit flipped, and under the upper byte of 1024, a value reads 1152 too large.
    constexpr uint32_t kUpperByte = 0x64, kMinus1152 = 0xE480E480;
    const auto pair = [&](uint32_t selectors) {
      return fma_pairs<half>(__byte_perm(word ^ 0x80808080, kUpperByte, selectors), pair_of_powers<half>(0),
                             kMinus1152);
    };
    return {pair(0x4140), pair(0x4342)};
  } else {
    using Fp8 = std::conditional_t<kType == DType::e4m3, e4m3, e5m2>;
    return {fp8_to_halves<Fp8, 0, 1>(word), fp8_to_halves<Fp8, 2, 3>(word)};
  }
}

template <class T>
__device__ inline uint4 widen_octet(uint2 words, DType type) {
  const auto join = [](uint2 low, uint2 high) { return uint4{low.x, low.y, high.x, high.y}; };
  switch (type) {
    case DType::e4m3: return join(widen<T, DType::e4m3>(words.x), widen<T, DType::e4m3>(words.y));
    case DType::e5m2: return join(widen<T, DType::e5m2>(words.x), widen<T, DType::e5m2>(words.y));
    default: return join(widen<T, DType::i8>(words.x), widen<T, DType::i8>(words.y));
  }
}

}  // namespace decodeops::gemv
