// Loads from a TokenTable.
#pragma once

#include "core/token_table.h"
#include "device/memory.cuh"

namespace decodeops {

// Negative if it is bad. `stored` is what the table's lengths hold, if it has them.
__device__ inline int checked_length(const TokenTable& table, int64_t stored) {
  if (!table.lengths.data) return table.max_length;
  return stored < 0 || stored > table.max_length ? -1 : static_cast<int>(stored);
}

__device__ inline Indices pages_of(const TokenTable& table, int token) {
  return skip_indices(table.pages.indices, token / table.request_tokens * table.pages.stride);
}

}  // namespace decodeops
