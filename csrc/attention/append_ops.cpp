// Checks of append_kv.
#include "attention/kernels.h"
#include "attention/ops.h"
#include "binding/checks.h"
#include "binding/to_views.h"

namespace decodeops::attention {

using namespace binding;

void append_kv_op(Call& call) {
  const Tensor& k_cache = call.tensor("k_cache");
  const Tensor& v_cache = call.tensor("v_cache");
  const Tensor& k_scale = call.tensor("k_scale");
  const Tensor& v_scale = call.tensor("v_scale");
  Tensor& k = call.tensor("k");
  Tensor& v = call.tensor("v");
  Tensor& slots = call.tensor("slots");

  AppendParams params;
  expect_rank(k_cache, 4, "[pages, page_size, kv_heads, head_size]");
  params.page_count = expect_count(k_cache, "pages", k_cache.size(0), 0, kMaxInt);
  params.page_size = expect_count(k_cache, "tokens per page", k_cache.size(1), 1, kMaxLength);
  params.kv_heads = expect_count(k_cache, "heads", k_cache.size(2), 1, kMaxHeads);
  params.head_size = check_token_rows(k);
  params.tokens = k.size(0);
  expect_shape(k, {params.tokens, params.kv_heads, k_cache.size(3)}, "[tokens, kv_heads, head_size]");
  expect_type_of(v, k);
  expect_shape(v, k.shape(), "[tokens, kv_heads, head_size]");
  check_caches(k_cache, v_cache, k);
  expect_writable(k_cache);
  expect_writable(v_cache);
  expect_indices(slots);
  expect_shape(slots, {params.tokens}, "[tokens]");
  check_cache_scale(k_scale, params.kv_heads);
  check_cache_scale(v_scale, params.kv_heads);
  if (!call.runs_kernels()) return call.run_reference();

  if (params.tokens == 0 || params.page_count == 0) return;
  align_rows(k, kVectorBytes);
  align_rows(v, kVectorBytes);
  params.k = rows<2>(k);
  params.v = rows<2>(v);
  params.k_cache = rows<3>(k_cache);
  params.v_cache = rows<3>(v_cache);
  params.slots = indices(slots);
  params.k_scale = floats(k_scale);
  params.v_scale = floats(v_scale);
  append_kv(params, call.gpu());
}

}  // namespace decodeops::attention
