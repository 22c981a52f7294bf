// What both mainloops know of a call, and of a piece of it.
//
// The weights are the MMA's A operand, so a tile's rows are rows of the weight, and its columns rows of x.
#pragma once

#include "device/memory.cuh"
#include "device/warp.cuh"
#include "gemv/kernels.h"

namespace decodeops::gemv {

constexpr int kTileInputs = 128;  // In a k-tile
constexpr int kWarpRows = 16;

// What follows from it is worked out where it is used, and holds no register through a mainloop.
__device__ inline uint32_t thread_afresh() { return pinned(threadIdx.x); }

// Some k-tiles of one output tile.
struct WorkItem {
  int matrix, first_row, rows;
  int x_matrix, first_column, columns;
  int first_k_tile, end_k_tile;
};

// An array with an entry for each group of each weight row, and its share of a window in shared memory.
struct SideArray {
  const char* data = nullptr;
  const char* end = nullptr;
  int64_t matrix_stride = 0, row_stride = 0;  // In bytes
  int entry_shift = 0, row_bytes = 0;
  int offset = 0, pitch = 0;  // In a window
  int window_row_bytes = 0;   // Whole pieces of 16
  int piece_bits = 0;         // 2^piece_bits threads copy a row side by side
  int safe_rows = 0;          // So many of a matrix's rows have no piece that runs past the tensor's end
};

// Much of a short product's time goes on instructions that run once. So what a call needs is one word, of
// which a kernel tests a bit in one instruction.
enum Feature : uint32_t {
  kExperts = 1 << 0,
  kConstantWeights = 1 << 1,
  kZeros = 1 << 2,
  kFp16Scales = 1 << 3,
  kFp32Scales = 1 << 4,
  kBlockScales = 1 << 5,  // Of weights or of x
  kXGroupScales = 1 << 6,
  kXRowScales = 1 << 7,
  kAffine = 1 << 8,  // Alpha, a bias or input scales
  kActivation = 1 << 9,
  kUsualOutputs = 1 << 10,  // kVectorOutputs, with no activation or with a plain SiLU gate
  kResidual = 1 << 11,
  kWholeVectors = 1 << 12,  // Every vector of outputs is complete, and aligned
  kFp16Out = 1 << 13,
  kFp32Out = 1 << 14,
  kNorm = 1 << 15,
  kByteX = 1 << 16,
  kVectorOutputs = 1 << 17,  // Whole vectors of 16-bit outputs
  kFp4X = 1 << 18,
};

// Rows are numbered as if gates and ups alternated, even where the matrix has them stacked.
struct Call : Problem {
  uint32_t features = 0;
  int gate_shift = 0, stack_shift = 0;  // 1 if it is gated, and if it is stacked
  int pair_shift = 0;                   // 1 if a thread's upper and lower rows are a gate and its up
  int stack_rows = 0;                   // N, or half of it if it is stacked
  int out_row_bytes = 0;
  float output_scale = 1;
  int64_t out_matrix_bytes = 0;

  int line_bytes = 0;  // Of the scales that 8-bit operands have for each k-tile
  int line_columns = 0;
  Divisor group;
  SideArray scales, zeros;  // Of 4-bit weights

  Divisor pairs_per_x_row;
  const int* sorted_pairs = nullptr;  // Where columns are pairs, sorted by expert

  __host__ __device__ bool has(uint32_t any_of) const { return features & any_of; }

  __host__ __device__ uint32_t matrix_row(uint32_t row) const {
    return (row >> stack_shift) + (row & stack_shift) * stack_rows;
  }

  // Of a warp's 16, the one that a quad has as the MMA's upper (0) or lower (1) row.
  __device__ uint32_t row_of_quad(uint32_t quad, int half) const {
    return (quad << pair_shift) + half * (8 - 7 * pair_shift);
  }
};

// Negative for an expert that is not here.
__device__ inline int local_expert(const Problem& problem, int id) {
  const int first = problem.routing.first_expert;
  return id >= first && id - first < problem.batches ? id - first : -1;
}

}  // namespace decodeops::gemv
