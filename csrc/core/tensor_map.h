// What TMA needs to copy tiles of a stack of matrices to shared memory.
#pragma once

#include <cstdint>

#include "core/gpu.h"

namespace decodeops {

// Rows are dense, and every row starts on a 16-byte boundary.
struct TiledMatrices {
  const void* data = nullptr;
  int64_t row_stride = 0, matrix_stride = 0;  // In bytes
  int row_bytes = 0, rows = 0, matrices = 0;
  int tile_row_bytes = 0;  // 64 or 128, which is also the width of the swizzle
  int tile_rows = 0;       // Up to 256
  bool is_shared = false;  // The two blocks of a cluster need the same tiles. It takes TMA
  // If so, each of the rows has a partner. Tiles count both, and have eight rows and their partners in turn.
  bool has_partners = false;
  int64_t partner_offset = 0;

  constexpr bool has_row(uint32_t row) const { return own_row(row) < static_cast<uint32_t>(rows); }
  constexpr int64_t offset_of(uint32_t row) const {
    return own_row(row) * row_stride + (row & 8 ? partner_offset : 0);
  }
  constexpr uint32_t own_row(uint32_t row) const { return has_partners ? row / 16 * 8 + row % 8 : row; }

  // TMA checks each dimension on its own. So it can take runs of eight rows only if all of them are whole.
  constexpr bool is_in_runs() const { return has_partners && rows % 8 == 0; }
  constexpr int box_rows() const { return has_partners && !is_in_runs() ? 16 : tile_rows >> is_shared; }
};

// It must reach the kernel inside a __grid_constant__ parameter.
struct alignas(64) TensorMap {
  char descriptor[128];  // A CUtensorMap, where the device has TMA: [matrix, run, partner, row, byte]
  TiledMatrices source;
  int box_rows = source.box_rows();  // What one instruction copies
  // A tile's first row, shifted right by these, is its coordinate in those two dimensions.
  int row_shift = source.is_in_runs() ? 31 : source.has_partners, run_shift = source.is_in_runs() ? 4 : 31;
};

TensorMap tensor_map(const TiledMatrices& source, const DeviceFacts& device);

}  // namespace decodeops
