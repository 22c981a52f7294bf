// A slab is what one warp multiplies at a time on mma.sync: 16 weight rows by 128 bytes.
#pragma once

#include "gemv/formats/format.cuh"

namespace decodeops::gemv {

constexpr int kSlabRowBytes = 128, kSlabBytes = kWarpRows * kSlabRowBytes;

template <class Format>
constexpr int kSlabRounds = 2 * Format::kPieceRounds;

// `slab` counts along the row, and x_of(round) gives the B operands of a round's two MMAs.
template <class Format, class XOf>
__device__ inline void multiply_slab(float (&sums)[1][4], const Call& call, const Piece (&pieces)[2],
                                     const typename Format::Scales& scales, int slab, XOf x_of) {
  constexpr int kInputs = kSlabRowBytes * 8 / Format::kWeightBits, kRounds = kSlabRounds<Format>;
  constexpr int kSpanRounds = Format::kSpanRounds < kRounds ? Format::kSpanRounds : kRounds;
#pragma unroll
  for (int first = 0; first < kRounds; first += kSpanRounds) {
    Format format(call, scales, slab * kInputs + first * (kInputs / kRounds));
    format.end_span();
    typename Format::Accumulator span[1][4] = {};
#pragma unroll
    for (int round = first; round < first + kSpanRounds; ++round) {
      uint32_t a[2][4];
      decode_round(a[0], a[1], format, pieces[round / Format::kPieceRounds], round);
      const uint4 b = x_of(round);
      mma<typename Format::Operand>(span[0], a[0], b.x, b.y);
      mma<typename Format::Operand>(span[0], a[1], b.z, b.w);
    }
    format.promote(sums, span);
  }
}

}  // namespace decodeops::gemv
