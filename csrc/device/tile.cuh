// The layout of a tile of rows in shared memory, swizzled against bank conflicts.
#pragma once

#include "device/warp.cuh"

namespace decodeops {

// Rows are cut into 16-byte chunks. ldmatrix reads the same chunk of eight rows at once, so each row
// permutes its chunks differently and the eight land in different banks. Tiles start on 128-byte boundaries.
template <int kRowBytes>
struct Swizzled {
  static constexpr int kChunks = kRowBytes / 16;

  __device__ static uint32_t offset(uint32_t row, uint32_t chunk) { return skip_rows(16 * chunk, row); }

  // The permutation is an exclusive or, so a lane finds its place once and moves by constants from there.
  // The step must share no bit with the row or chunk that it starts from.
  __device__ static SharedAddress skip_rows(SharedAddress from, uint32_t rows) {
    return (from ^ 16 * (kChunks >= 8 ? rows % 8 : rows / 2 % 4)) + rows * kRowBytes;
  }

  __device__ static SharedAddress skip_chunks(SharedAddress from, uint32_t chunks) {
    return (from ^ 16 * (chunks % 8)) + chunks / 8 * 128;
  }

  // A lane's address for load_matrices to make an MMA's A operand of 16 rows by two chunks.
  __device__ static uint32_t operand_offset() { return offset(lane_id() % 16, lane_id() / 16); }

  // The same for load_matrices_transposed.
  __device__ static uint32_t transposed_operand_offset() {
    return offset(lane_id() % 8 + lane_id() / 16 * 8, lane_id() / 8 % 2);
  }
};

// The A operands of two MMAs, from four registers of a thread's upper row and four of its lower one.
__device__ inline void set_operands(uint32_t (&first)[4], uint32_t (&second)[4], const uint32_t (&upper)[4],
                                    const uint32_t (&lower)[4]) {
  first[0] = upper[0], first[1] = lower[0], first[2] = upper[1], first[3] = lower[1];
  second[0] = upper[2], second[1] = lower[2], second[2] = upper[3], second[3] = lower[3];
}

}  // namespace decodeops
