// How FP8 and INT8 values become 16-bit MMA operands. Every one of them is exact in fp16 and in bf16.
#pragma once

#include "device/byte_ptx.cuh"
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
  } else if constexpr (kType == DType::e4m3 && kConvertsFp8) {
    return convert_e4m3(word);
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

// The lanes of a quad take turns at the octets of their rows, so x can stay in its own order.
struct DealtOctets {
  uint32_t row[2][8];  // Round r has words 2r and 2r + 1

  __device__ static uint32_t lane_offset() {
    return UnitTile::offset(quad_id(), quad_lane() / 2) + quad_lane() % 2 * 8;
  }

  __device__ explicit DealtOctets(SharedAddress source) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto octet =
          load_shared<uint2>(UnitTile::skip_rows(UnitTile::skip_chunks(source, i % 4 * 2), i / 4 * 8));
      row[i / 4][i % 4 * 2] = octet.x, row[i / 4][i % 4 * 2 + 1] = octet.y;
    }
  }
};

}  // namespace decodeops::gemv
