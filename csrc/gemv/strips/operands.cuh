// The strip kernel's arithmetic. A strip of x is the A operand, and stays in registers while the tiles pass.
//
// A lane has the same 32 neighbouring inputs of both operands. Its sums are [half of the tile, 4].
#pragma once

#include "gemv/formats/bytes.cuh"

namespace decodeops::gemv {

// Hopper's FP8 tensor cores keep only about 14 bits of a sum, so both operands are widened.
class E4m3Strip {
 public:
  __device__ void set(const WordRuns<true>& x) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint2 upper = widened(x.row[0][i]), lower = widened(x.row[1][i]);
      uint32_t (&a)[4] = x_[i];
      a[0] = upper.x, a[1] = lower.x, a[2] = upper.y, a[3] = lower.y;
    }
  }

  __device__ void multiply(float (&sums)[2][4], const WordRuns<true>& weights) const {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const uint2 b = widened(weights.row[i % 2][i / 2]);
      mma<half>(sums[i % 2], x_[i / 2], b.x, b.y);
    }
  }

 private:
  __device__ static uint2 widened(uint32_t word) { return widen<half, DType::e4m3>(word); }

  uint32_t x_[8][4] = {};
};

// A unit's sum is at most 2^21, and so exact in fp32 too.
class Int8Strip {
 public:
  __device__ void set(const WordRuns<true>& x) {
#pragma unroll
    for (int i = 0; i < 16; ++i) x_[i / 4][i % 4] = x.row[i % 2][i / 2];
  }

  __device__ void multiply(float (&sums)[2][4], const WordRuns<true>& weights) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto& b = weights.row[i];
      int exact[4] = {};
#pragma unroll
      for (int step = 0; step < 4; ++step) mma<int8_t>(exact, x_[step], b[2 * step], b[2 * step + 1]);
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i][j] = static_cast<float>(exact[j]);
    }
  }

 private:
  uint32_t x_[4][4] = {};
};

}  // namespace decodeops::gemv
