// Loads from a TokenTable.
#pragma once

#include "core/token_table.h"
#include "device/memory.cuh"

namespace decodeops {

// Negative if it is bad.
__device__ inline int length_of(const TokenTable& table, int token) {
  const int64_t length = table.lengths.data ? load_wide_index(table.lengths, token) : table.max_length;
  return length < 0 || length > table.max_length ? -1 : static_cast<int>(length);
}

__device__ inline Indices pages_of(const TokenTable& table, int token) {
  return skip_indices(table.pages.indices, token / table.request_tokens * table.pages.stride);
}

}  // namespace decodeops
