// Loads from the matrices of indices that describe trees.
#pragma once

#include "device/memory.cuh"
#include "speculative/kernels.h"

namespace decodeops::speculative {

__device__ inline PendingIndex fetch_cell(const IndexRows& rows, int row, int column) {
  return fetch_index(rows.indices, row * rows.stride + column);
}

}  // namespace decodeops::speculative
