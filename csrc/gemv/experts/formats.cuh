// What the expert kernel adds to formats.cuh.
#pragma once

#include "gemv/formats/bytes.cuh"
#include "gemv/formats/fp4.cuh"
#include "gemv/formats/int4.cuh"
#include "gemv/formats/plain.cuh"

namespace decodeops::gemv {

// e4m3 weights with an fp32 scale for every block of 128 x 128, or with none. A unit lies within one block.
struct BlockFp8 {
  using Operand = half;
  using Words = DealtOctets;
  static constexpr int kInputs = kScaleBlock, kSpanRounds = 4;
  static constexpr bool kInterleaved = false;
  static constexpr float kOutputScale = 1;

  // The window has a single row.
  struct ScaleRows {
    SharedAddress row = 0;

    ScaleRows() = default;
    __device__ ScaleRows(const SideArrays& sides, const ScaleWindow& window, int)
        : row(window.scales_of(sides, 0)) {}
  };

  struct Scales {
    float scale;

    __device__ Scales(const SideArrays& sides, const ScaleRows& rows, int chunk)
        : scale(sides.scales.data ? load_shared<float>(rows.row + chunk * sizeof(float)) : 1) {}
  };

  class Span {
   public:
    __device__ Span(const Scales& scales, int) : scale_(scales.scale) {}
    __device__ float scale(int) const { return scale_; }

    __device__ void decode(uint32_t (&pairs)[4], const Words& words, int row, int round) const {
      for (int i = 0; i < 2; ++i) {
        const uint2 four = widen<half, DType::e4m3>(words.row[row][2 * round + i]);
        pairs[2 * i] = four.x, pairs[2 * i + 1] = four.y;
      }
    }

   private:
    float scale_;
  };
};

// FP8 becomes fp16 in a quarter of the instructions that bf16 would take, so x becomes fp16 too.
template <class Format>
constexpr bool kRescalesX = std::is_same_v<Format, BlockFp8>;

// The weight rows that share a row of scales, or 0 if there are no scales.
template <class Format>
constexpr int kRowsPerScale = 1;
template <>
inline constexpr int kRowsPerScale<BlockFp8> = kScaleBlock;
template <class T>
constexpr int kRowsPerScale<Plain<T>> = 0;

// The rows of scales in a window.
template <class Format>
constexpr int kWindowRows = kRowsPerScale<Format> == 1 ? kUnitRows : 1;

// The scales of 4-bit weights need the room of one stage.
template <class Format>
constexpr int kExpertStages = kRowsPerScale<Format> == 1 ? 3 : 4;

// At 4 bits it is decoding that sets the pace, and a prefetch only costs instructions.
template <class Format>
constexpr bool kGainsFromPrefetch = kRowsPerScale<Format> != 1;

// The scales of small groups need the registers of half the sums.
template <class Format>
constexpr int kExpertBands = Format::kSpanRounds > 1 ? 8 : 4;

// The most that fit in half of a multiprocessor's registers, in the kernel for one token.
template <class Format>
constexpr int kLoneWarps = Format::kSpanRounds == 1     ? 8
                           : kRowsPerScale<Format> == 1 ? 12
                                                        : 16;

}  // namespace decodeops::gemv
