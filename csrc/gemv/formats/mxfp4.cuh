// e2m1 codes with a power of two for every 32. No 16-bit dtype holds all such products, so the largest scale
// of a span goes on the accumulators, and only the others' ratios to it on the operands.
#pragma once

#include "device/e8m0.cuh"
#include "gemv/formats/format.cuh"

namespace decodeops::gemv {

// In bf16 a span is a k-tile, of which each lane of a quad has the inputs of one scale. fp16 lacks the range
// even for the ratios, so its spans have one scale each.
template <class T>
class Mxfp4 : public FormatBase<T, 4, kIsHalf<T> ? Order::dealt : Order::runs, GroupScales<!kIsHalf<T>>> {
 public:
  static constexpr int kGroupSize = 32;
  static constexpr TileCost kCost = kIsHalf<T> ? TileCost{160, 2.4f} : TileCost{100, 1.9f};
  static constexpr int kSpanRounds = kIsHalf<T> ? 1 : 4;
  static constexpr Tiles kTiles = kIsHalf<T> ? Tiles::narrow : Tiles::both;
  static constexpr Shuffle kShuffle = Shuffle::pairs;

  __device__ Mxfp4(const Call&, const typename Mxfp4::Scales& scales, uint32_t first_input) {
    for (int row = 0; row < 2; ++row) {
      const int own = load_shared<uint8_t>(scales.scales[row] + first_input / kGroupSize);
      largest_[row] = kIsHalf<T> ? own : max_lanes<1, 4>(own);
      // Two copies of the ratio, times the 2^14 or 2^126 that spread_e2m1 leaves out.
      factors_[row] = kIsHalf<T> ? pair_of_powers<T>(14) : max(253 + own - largest_[row], 0) * 0x00800080;
    }
  }

  __device__ void decode(uint32_t (&pairs)[4], const Piece& piece, int row, int round) const {
    spread_e2m1<T>(pairs, piece.row[row][round]);
    for (uint32_t& pair : pairs) pair = multiply_pairs<T>(pair, factors_[row]);
  }

  template <class Sums, class Span>
  __device__ void promote(Sums& sums, const Span& span) const {
    add_span(sums, span, from_e8m0(largest_[0]), from_e8m0(largest_[1]));
  }

 private:
  int largest_[2];
  uint32_t factors_[2];
};

}  // namespace decodeops::gemv
