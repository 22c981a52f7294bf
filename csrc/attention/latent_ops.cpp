// Checks and allocation of mla_paged_decode.
#include "attention/decode_arguments.h"
#include "attention/ops.h"
#include "binding/checks.h"
#include "binding/to_views.h"

namespace decodeops::attention {
namespace {

using namespace binding;

void check_queries(const Tensor& q, const Tensor& q_rope) {
  expect_type(q, {Type::f16, Type::bf16});
  expect_rank(q, 3, "[tokens, heads, 512]");
  expect_count(q, "heads", q.size(1), 1, kMaxHeads);
  expect_shape(q, {q.size(0), q.size(1), kLatentSize}, "[tokens, heads, 512]");
  expect_type_of(q_rope, q);
  expect_shape(q_rope, {q.size(0), q.size(1), kRopeSize}, "[tokens, heads, 64]");
}

void check_latent_caches(const Tensor& latents, const Tensor& ropes, const Tensor& q) {
  expect_rank(latents, 3, "[pages, page_size, 512]");
  expect_shape(latents, {latents.size(0), latents.size(1), kLatentSize}, "[pages, page_size, 512]");
  expect_aligned_rows(latents, kVectorBytes);
  check_caches(latents, latents, q);  // The latents are both keys and values
  expect_type_of(ropes, latents);
  expect_shape(ropes, {latents.size(0), latents.size(1), kRopeSize}, "[pages, page_size, 64]");
  expect_aligned_rows(ropes, kVectorBytes);
}

}  // namespace

void mla_paged_decode_op(Call& call) {
  Tensor& q = call.tensor("q");
  Tensor& q_rope = call.tensor("q_rope");
  const Tensor& latents = call.tensor("latent_cache");
  const Tensor& ropes = call.tensor("rope_cache");
  const Tensor& kv_scale = call.tensor("kv_scale");

  DecodeParams params;
  params.kv_heads = 1;
  params.head_size = kLatentSize;
  check_queries(q, q_rope);
  check_latent_caches(latents, ropes, q);
  check_requests(call, q, params);
  check_page_table(call, latents, params);
  check_softmax(call, params);
  expect_float(kv_scale);
  expect_one_element(kv_scale);
  check_destinations(call, q, q.shape().without_last(), "[tokens, heads]");
  if (!call.runs_kernels()) return;

  if (!bind_rows(call, q, params)) return;
  bind_page_table(call, params);
  params.k = cache_rows(ropes);
  params.v = cache_rows(latents);
  params.k_scale = params.v_scale = floats(kv_scale);
  decode_latent(params, aligned_rows<2>(q_rope, kVectorBytes), call.gpu());
}

}  // namespace decodeops::attention
