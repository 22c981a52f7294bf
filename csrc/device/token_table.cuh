// Loads from a TokenTable.
#pragma once

#include "core/token_table.h"
#include "device/memory.cuh"

namespace decodeops {

// Negative if it is bad. `stored` is from the table's lengths, if it has them.
__device__ inline int checked_length(const TokenTable& table, PendingIndex stored) {
  const int length = table.lengths.data ? stored.get() : table.max_length;
  return static_cast<uint32_t>(length) > static_cast<uint32_t>(table.max_length) ? -1 : length;
}

__device__ inline Indices pages_of(const TokenTable& table, int token) {
  return skip_indices(table.pages.indices, token / table.request_tokens * table.pages.stride);
}

}  // namespace decodeops
