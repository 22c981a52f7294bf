// Stores to a KV cache.
#pragma once

#include "core/cache_write.h"
#include "device/memory.cuh"

namespace decodeops {

// A head's row in one of the two caches, or null if there is no such slot.
__device__ inline char* cache_row(const CacheWrite& write, const Rows<3>& cache, int64_t slot, int head) {
  if (slot < 0 || slot >= int64_t{write.page_count} * write.page_size) return nullptr;
  return row_at(cache, slot / write.page_size, slot % write.page_size, head);
}

// Stores x / scale as octet i of the row. FP8 saturates.
__device__ inline void store_in_cache(char* row, int i, DType dtype, Octet x, float scale) {
  if (scale != 1) {
    for (float& value : x.value) value /= scale;
  }
  if (!is_fp8(dtype)) return store_octet(row, i, dtype, x);
  const auto word = [&](int j) {
    return pack_fp8(x[j], x[j + 1], dtype) | pack_fp8(x[j + 2], x[j + 3], dtype) << 16;
  };
  at<uint2>(row + 8 * i) = {word(0), word(4)};
}

}  // namespace decodeops
