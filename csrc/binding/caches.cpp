#include "binding/caches.h"

#include "binding/checks.h"
#include "binding/to_views.h"

namespace decodeops::binding {

constexpr int kMaxPageSize = 1 << 30;

int check_head_size(const Tensor& rows, int most) {
  const int64_t head_size = rows.size(-1);
  if (head_size == 0 || head_size > most || head_size % 8 != 0) {
    rows.label().must_be("of a head size that is a positive multiple of 8 up to ", most, ", got ",
                         rows.shape());
  }
  return static_cast<int>(head_size);
}

int check_token_rows(const Tensor& rows, bool takes_fp8) {
  takes_fp8 ? expect_type(rows, {Type::f16, Type::bf16, Type::f32, Type::e4m3}) : expect_float(rows);
  expect_rank(rows, 3, "[tokens, heads, head_size]");
  expect_count(rows, "heads", rows.size(1), 1, kMaxHeads);
  return check_head_size(rows, kMaxHeadSize);
}

void check_cache_pair(const Tensor& k, const Tensor& v, const Tensor& rows) {
  const bool takes_fp8 = rows.element_bytes() == 2;
  const bool holds_fp8 = k.type() == Type::e4m3 || k.type() == Type::e5m2;
  if (k.type() != rows.type() && !(takes_fp8 && holds_fp8)) {
    k.label().must_be(rows.type(), takes_fp8 ? ", float8_e4m3fn or float8_e5m2" : "", " when ", rows.label(),
                      " is ", rows.type(), ", got ", k.type(),
                      k.type() == Type::u8 ? "; .view() raw bytes as the FP8 dtype that they hold" : "");
  }
  expect_type_of(v, k);
  expect_shape_of(v, k);
  const int alignment = holds_fp8 ? kVectorBytes / 2 : kVectorBytes;
  expect_aligned_rows(k, alignment);
  expect_aligned_rows(v, alignment);
}

void check_caches(const Tensor& k, const Tensor& v, const Tensor& rows) {
  if (k.size(-1) != rows.size(-1)) {
    k.label().must_be("of head size ", rows.size(-1), " as ", rows.label(), " is, got ", k.shape());
  }
  check_cache_pair(k, v, rows);
}

void check_cache_scale(const Tensor& scale, int kv_heads) {
  expect_float(scale);
  if (scale.elements() != 1) expect_shape(scale, {kv_heads}, "[1] or [kv_heads]");
}

void check_cache_write(Call& call) {
  const Tensor& k_cache = call.tensor("k_cache");
  const Tensor& v_cache = call.tensor("v_cache");
  const Tensor& k = call.tensor("k");
  const Tensor& v = call.tensor("v");
  const Tensor& slots = call.tensor("slots");

  expect_rank(k_cache, 4, "[pages, page_size, kv_heads, head_size]");
  expect_count(k_cache, "pages", k_cache.size(0), 0, kMaxInt);
  expect_count(k_cache, "tokens per page", k_cache.size(1), 1, kMaxPageSize);
  const int kv_heads = expect_count(k_cache, "heads", k_cache.size(2), 1, kMaxHeads);
  check_token_rows(k);
  expect_shape(k, {k.size(0), kv_heads, k_cache.size(3)}, "[tokens, kv_heads, head_size]");
  expect_type_of(v, k);
  expect_shape(v, k.shape(), "[tokens, kv_heads, head_size]");
  check_caches(k_cache, v_cache, k);
  expect_indices(slots);
  expect_shape(slots, {k.size(0)}, "[tokens]");
  check_cache_scale(call.tensor("k_scale"), kv_heads);
  check_cache_scale(call.tensor("v_scale"), kv_heads);
}

CacheWrite cache_write(Call& call) {
  const Tensor& k_cache = call.tensor("k_cache");
  Tensor& k = call.tensor("k");
  CacheWrite write;
  write.k = aligned_rows<2>(k, kVectorBytes);
  write.v = aligned_rows<2>(call.tensor("v"), kVectorBytes);
  write.k_cache = rows<3>(k_cache);
  write.v_cache = rows<3>(call.tensor("v_cache"));
  write.slots = indices(call.tensor("slots"));
  write.k_scale = floats(call.tensor("k_scale"));
  write.v_scale = floats(call.tensor("v_scale"));
  write.tokens = k.size(0);
  write.page_count = static_cast<int>(k_cache.size(0));
  write.page_size = static_cast<int>(k_cache.size(1));
  write.kv_heads = static_cast<int>(k_cache.size(2));
  write.head_size = static_cast<int>(k_cache.size(3));
  return write;
}

}  // namespace decodeops::binding
