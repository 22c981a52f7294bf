// fp16 or bf16 weights.
#pragma once

#include "gemv/formats/tile.cuh"
#include "gemv/formats/unit.cuh"

namespace decodeops::gemv {

template <class T>
struct Plain {
  using Operand = T;
  using Words = WordRuns<false>;
  using ScaleRows = NoScaleRows;
  using Scales = NoScales;
  static constexpr int kInputs = 64, kSpanRounds = 2;
  static constexpr bool kInterleaved = false, kIsFp4 = false;
  static constexpr float kOutputScale = 1;

  __device__ static int slot_of(int octet) { return octet; }

  struct Span {
    __device__ Span(const Scales&, int) {}
    __device__ float scale(int) const { return 1; }

    __device__ void decode(uint32_t (&pairs)[4], const Words& words, int row, int round) const {
      for (int i = 0; i < 4; ++i) pairs[i] = words.row[row][4 * round + i];
    }
  };
};

template <class T>
class PlainTile : public OperandTile<T> {
 public:
  using Scales = NoTileScales;
  static constexpr TileCost kCost = {10, 2.2f};

  __device__ PlainTile(const TileCall& call, const Scales&, SharedAddress weights, int)
      : OperandTile<T>(call, weights) {}

  template <int kN8>
  __device__ void promote(float (&sums)[kN8][4], const float (&span)[kN8][4]) const {
    add_span(sums, span, 1, 1);
  }
};

}  // namespace decodeops::gemv
