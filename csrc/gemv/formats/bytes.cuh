// FP8 and INT8 weights. Every such value is exact in fp16 and in bf16.
#pragma once

#include "gemv/formats/tile.cuh"
#include "gemv/formats/unit.cuh"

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

// 8-bit weights as 16-bit operands. Their type changes no register's place, so it is left to run time.
template <class T>
struct Bytes : BlockScaled {
  using Operand = T;
  using Words = DealtOctets;
  using ScaleRows = NoScaleRows;
  static constexpr int kInputs = 128, kSpanRounds = 4;
  static constexpr bool kInterleaved = false, kIsFp4 = false;
  static constexpr float kOutputScale = 1;

  __device__ static int slot_of(int octet) { return octet; }

  struct Scales {
    DType type;

    __device__ Scales(const SideArrays& sides, const ScaleRows&, int) : type(sides.weight_type) {}
  };

  struct Span {
    DType type;

    __device__ explicit Span(DType type) : type(type) {}
    __device__ Span(const Scales& scales, int) : type(scales.type) {}
    __device__ float scale(int) const { return 1; }

    __device__ void decode(uint32_t (&pairs)[4], const Words& words, int row, int round) const {
      const uint4 octet = widen_octet<T>({words.row[row][2 * round], words.row[row][2 * round + 1]}, type);
      pairs[0] = octet.x, pairs[1] = octet.y, pairs[2] = octet.z, pairs[3] = octet.w;
    }
  };
};

// Weights and x of one type, T, which the tensor cores take as it is.
template <class T>
class ByteTile : public OperandTile<T> {
 public:
  using Scales = BlockScales;
  static constexpr TileCost kCost = {4, std::is_same_v<T, int8_t> ? 1.1f : 0.75f};

  __device__ ByteTile(const TileCall& call, const Scales& scales, SharedAddress weights, int k_tile)
      : OperandTile<T>(call, weights), call_(call), scales_(scales), k_tile_(k_tile) {}

  template <class Accumulator, int kN8>
  __device__ void promote(float (&sums)[kN8][4], const Accumulator (&span)[kN8][4]) const {
    call_.windows ? scales_.add_scaled<false>(sums, span, k_tile_) : add_span(sums, span, 1, 1);
  }

 private:
  const TileCall& call_;
  const Scales& scales_;
  const int k_tile_;
};

// Weights of kType under any other x. Four of them become fp16 in two instructions, and bf16 in eight, so x
// is packed as fp16 whatever its dtype, with a scale for each k-tile.
template <DType kType>
class WidenedTile : public TileFormat<half, 8> {
 public:
  using Scales = BlockScales;
  static constexpr TileCost kCost = {25, 1.8f};
  static constexpr bool kRescalesX = true, kIsRare = kType != DType::e4m3;

  // A lane has four neighbouring inputs of each step.
  __device__ static int place_of(int octet, int pair) {
    return octet / 2 * 8 + pair % 2 * 4 + octet % 2 * 2 + pair / 2;
  }

  __device__ WidenedTile(const TileCall& call, const Scales& scales, SharedAddress weights, int k_tile)
      : is_stacked_(call.scheduler.is_stacked), scales_(scales), weights_(weights), k_tile_(k_tile) {}

  __device__ void decode(uint32_t (&upper)[4], uint32_t (&lower)[4], int round) const {
    uint32_t words[4];
    load_matrices(words, Swizzled<128>::skip_chunks(weights_, 2 * round));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint2 pairs = widen<half, kType>(words[i]);
      uint32_t* step = (i % 2 ? lower : upper) + i / 2 * 2;
      step[0] = pairs.x, step[1] = pairs.y;
    }
  }

  template <int kN8>
  __device__ void promote(float (&sums)[kN8][4], const float (&span)[kN8][4]) const {
    is_stacked_ ? scales_.add_scaled<true>(sums, span, k_tile_)
                : scales_.add_scaled<false>(sums, span, k_tile_);
  }

 private:
  const bool is_stacked_;
  const Scales& scales_;
  const SharedAddress weights_;
  const int k_tile_;
};

}  // namespace decodeops::gemv
