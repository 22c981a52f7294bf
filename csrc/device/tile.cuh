// A tile of rows in shared memory, swizzled against bank conflicts.
#pragma once

#include "device/warp.cuh"

namespace decodeops {

// Rows are cut into 16-byte chunks. ldmatrix reads the same chunk of eight rows at once, so each row
// permutes its chunks differently and the eight land in different banks.
template <int kRowBytes>
struct SwizzledTile {
  static constexpr int kChunks = kRowBytes / 16;

  char* base;

  __device__ char* chunk(int row, int index) const {
    const int swizzle = kChunks >= 8 ? row % 8 : row / 2 % 4;
    // Apart, the high bits of the index become an immediate offset.
    return base + (row * kRowBytes + ((index % 8) ^ swizzle) * 16) + index / 8 * 128;
  }

  // The A operand of an MMA: 16 rows of chunks 2 * step and the next.
  __device__ void load_operand(uint32_t (&a)[4], int step, int first_row = 0) const {
    load_matrices(a, chunk_of_step(first_row + lane_id() % 16, step, lane_id() / 16));
  }

  // The same 16 x 16 block of 16-bit elements, transposed.
  __device__ void load_operand_transposed(uint32_t (&a)[4], int step) const {
    load_matrices_transposed(a, chunk_of_step(lane_id() % 8 + lane_id() / 16 * 8, step, lane_id() / 8 % 2));
  }

 private:
  __device__ char* chunk_of_step(int row, int step, int half) const {
    return chunk(row, step % 4 * 2 + half) + step / 4 * 128;
  }
};

}  // namespace decodeops
