// A block needs about a microsecond of instructions before it asks for its first weights, and memory would be
// idle meanwhile. So spare warps begin by prefetching them to L2, which is allowed before the kernels ahead
// have ended.
#pragma once

#include "gemv/call.cuh"

namespace decodeops::gemv {

constexpr int kLineBytes = 128;

// It repeats what it needs of the call, since each line of parameters costs a trip to L2.
class alignas(64) FirstLines {
 public:
  FirstLines() = default;

  // Block (x, y) starts with tile (x * x_step + y * y_step) / column_tiles of the rows, at input y *
  // y_inputs.
  struct Grid {
    int tile_rows, x_step = 1, y_step = 0, column_tiles = 1, y_inputs = 0;
  };

  // Of `most_lines`, each row gets its first few. Experts and batches of matrices get none.
  FirstLines(const Call& call, const Grid& grid, int weight_bits, int most_lines);

  __device__ void prefetch(uint32_t thread, uint32_t threads) const {
    const uint32_t first_row = ((blockIdx.x * x_step_ + blockIdx.y * y_step_) >> 16) * tile_rows_;
#pragma unroll 1
    for (uint32_t i = thread; i < uint32_t{tile_rows_} << line_bits_; i += threads) {
      const uint32_t own = min(first_row + (i >> line_bits_), last_row_), line = i & ((1 << line_bits_) - 1);
      const uint64_t row = (own >> stack_shift_) + (own & stack_shift_) * stack_rows_;
      if (scales_ && line == 0) prefetch_line(scales_ + row * scale_stride_ + blockIdx.y * y_scale_bytes_);
      prefetch_line(weights_ + row * stride_ + min(blockIdx.y * y_bytes_ + line * kLineBytes, last_byte_));
    }
  }

 private:
  const uint8_t* weights_ = nullptr;
  const char* scales_ = nullptr;
  uint32_t stride_ = 0, scale_stride_ = 0, last_row_ = 0, stack_rows_ = 0, last_byte_ = 0;
  uint32_t y_bytes_ = 0, y_scale_bytes_ = 0;
  uint32_t x_step_ = 0, y_step_ = 0;  // In 2^-16 tiles
  uint16_t tile_rows_ = 0;
  uint8_t line_bits_ = 0, stack_shift_ = 0;
};
static_assert(sizeof(FirstLines) == 64);

}  // namespace decodeops::gemv
