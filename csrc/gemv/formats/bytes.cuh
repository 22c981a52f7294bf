// FP8 and INT8 weights. Every such value is exact in fp16 and in bf16.
#pragma once

#include "gemv/formats/format.cuh"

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

// Gives a format the scales of blocks of weights, and of groups of x. Both are optional.
template <class Base>
class BlockScaled : public Base {
 public:
  using typename Base::Scales;

  __device__ BlockScaled(const Call& call, const Scales& scales, int first_input)
      : call_(call), scales_(scales), k_tile_(uint32_t(first_input) / kTileInputs) {}

  __device__ void end_span() { of_rows_ = scales_.of_rows(call_, k_tile_); }

  template <class Sums, class Span>
  __device__ void promote(Sums& sums, const Span& span) const {
    scales_.add_scaled(call_, sums, span, of_rows_, k_tile_);
  }

 private:
  const Call& call_;
  const Scales& scales_;
  const int k_tile_;
  decltype(scales_.of_rows(call_, 0)) of_rows_;
};

// Weights and x of one type, T, for the 8-bit tensor cores.
template <class T>
struct Bytes : BlockScaled<Undecoded<T, BlockScales>> {
  using Bytes::BlockScaled::BlockScaled;
  static constexpr TileCost kCost = {23, std::is_same_v<T, int8_t> ? 1.1f : 0.78f};
};

// Bytes<e4m3> for the many-rows mainloop's swapped tiles. Loading a scale for each of the MMA's columns would
// take a third of the bandwidth of shared memory.
struct SwappedFp8 : BlockScaled<Undecoded<e4m3, SwappedBlockScales>> {
  using BlockScaled::BlockScaled;
  static constexpr bool kIsSwapped = true;
};

// Weights of kType under an x of T.
template <class T, DType kType>
struct WidenedBytes : BlockScaled<FormatBase<T, 8, Order::runs, BlockScales>> {
  using WidenedBytes::BlockScaled::BlockScaled;
  static constexpr TileCost kCost = {kIsHalf<T> ? 55.0f : 80.0f, 1.8f};
  static constexpr Tiles kTiles = kType == DType::e4m3 ? Tiles::both : Tiles::narrow;

  __device__ void decode(uint32_t (&pairs)[4], const Piece& piece, int row, int round) const {
    for (int i = 0; i < 2; ++i) {
      const uint2 four = widen<T, kType>(piece.row[row][2 * round + i]);
      pairs[2 * i] = four.x, pairs[2 * i + 1] = four.y;
    }
  }
};

}  // namespace decodeops::gemv
