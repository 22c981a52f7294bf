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
};

// It must reach the kernel inside a __grid_constant__ parameter.
struct alignas(64) TensorMap {
  char descriptor[128];  // A CUtensorMap, where the device has TMA
  TiledMatrices source;
};

TensorMap tensor_map(const TiledMatrices& source, const DeviceFacts& device);

}  // namespace decodeops
