// The check of a cache that holds each latent and its rotary part in one row.
#pragma once

#include "binding/checks.h"
#include "binding/to_views.h"
#include "core/latent_rows.h"

namespace decodeops::binding {

// Says whether its rows are PackedLatents.
inline bool check_latent_rows(const Tensor& cache) {
  expect_type(cache, {Type::bf16, Type::u8});
  expect_rank(cache, 3, "[pages, page_size, row]");
  const bool is_packed = cache.type() == Type::u8;
  const int row = is_packed ? PackedLatent::kBytes : PackedLatent::kSize + PackedLatent::kRopeSize;
  expect_shape(cache, {cache.size(0), cache.size(1), row}, "[pages, page_size, 576 in bf16 or 656 in uint8]");
  expect_count(cache, "tokens per page", cache.size(1), 1, kMaxInt);
  expect_count(cache, "slots", cache.size(0) * cache.size(1), 0, kMaxInt);
  expect_aligned_rows(cache, kVectorBytes);
  return is_packed;
}

}  // namespace decodeops::binding
