// Loads from the matrices of indices that describe trees.
#pragma once

#include "device/memory.cuh"
#include "speculative/kernels.h"

namespace decodeops::speculative {

// Not through fetch_index: its test for an absent tensor costs verify_tree_greedy a fifth of its time.
__device__ inline PendingIndex fetch_cell(const IndexRows& rows, int row, int column) {
  PendingIndex index;
  index.fetch(rows.indices, row * rows.stride + column);
  return index;
}

}  // namespace decodeops::speculative
