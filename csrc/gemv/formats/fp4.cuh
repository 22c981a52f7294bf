// e2m1 codes with an e4m3 scale for every 16. Their product has at most 6 significant bits, so the scale
// can go on the operand and lose nothing.
#pragma once

#include "gemv/formats/format.cuh"

namespace decodeops::gemv {

// Eight codes of an FP4 x under their scale, in their own order. fp16 holds them exactly.
__device__ inline uint4 widen_fp4_octet(uint32_t codes, uint32_t scale) {
  const uint32_t factor = fp8_to_halves<e4m3, 0, 1>(__byte_perm(scale, 0, 0));
  uint32_t pairs[4];
  spread_e2m1<half>(pairs, codes);
  for (uint32_t& pair : pairs)
    pair = multiply_pairs<half>(multiply_pairs<half>(pair, pair_of_powers<half>(14)), factor);
  return {__byte_perm(pairs[0], pairs[1], 0x5410), __byte_perm(pairs[2], pairs[3], 0x5410),
          __byte_perm(pairs[0], pairs[1], 0x7632), __byte_perm(pairs[2], pairs[3], 0x7632)};
}

// A lane takes 32 neighbouring inputs of its rows, so that it needs only two scales for each.
template <class T>
class Fp4 : public FormatBase<T, 4, Order::runs, GroupScales<2>> {
 public:
  static constexpr int kGroupSize = 16;
  static constexpr TileCost kCost = {100, 1.9f};
  static constexpr float kOutputScale = kIsHalf<T> ? 0x1p7f : 0x1p8f;
  static constexpr Shuffle kShuffle = Shuffle::pairs;

  // The factors carry as much of spread_e2m1's as fits beside 448.
  __device__ Fp4(const Call&, const GroupScales<2>& scales, int first_input) {
    for (int row = 0; row < 2; ++row) {
      uint32_t two =
          fp8_to_halves<e4m3, 0, 1>(load_shared<uint16_t>(scales.scales[row] + uint32_t(first_input) / 16));
      if constexpr (!kIsHalf<T>) two = pack<T>(unpack<half>(two).x, unpack<half>(two).y);
      factors_[row] = bits_as<PairOf<T>>(multiply_pairs<T>(two, pair_of_powers<T>(kIsHalf<T> ? 7 : 118)));
    }
  }

  __device__ void decode(uint32_t (&pairs)[4], const Piece& piece, int row, int round) const {
    const T factor = round < 2 ? factors_[row].x : factors_[row].y;
    spread_e2m1<T>(pairs, piece.row[row][round]);
    for (uint32_t& pair : pairs) pair = multiply_pairs<T>(pair, bits_as<uint32_t>(PairOf<T>(factor, factor)));
  }

  template <class Sums, class Span>
  __device__ void promote(Sums& sums, const Span& span) const {
    add_span(sums, span);
  }

 private:
  PairOf<T> factors_[2];
};

template <class T>
struct ChainedFp4 : Fp4<T> {
  using Fp4<T>::Fp4;
  static constexpr bool kIsChained = true;
};

}  // namespace decodeops::gemv
