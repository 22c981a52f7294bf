// Checks and allocation of mla_paged_decode.
#include "attention/decode_arguments.h"
#include "attention/ops.h"
#include "binding/checks.h"
#include "binding/to_views.h"

namespace decodeops::attention {
namespace {

using namespace binding;

// Returns the latent's size.
int check_queries(const Tensor& q, const Tensor& q_rope) {
  expect_type(q, {Type::f16, Type::bf16, Type::e4m3});
  expect_rank(q, 3, "[tokens, heads, latent_size]");
  expect_count(q, "heads", q.size(1), 1, kMaxHeads);
  if (q.size(2) != 256 && q.size(2) != 512)
    q.label().must_be("of a latent size of 256 or 512, got ", q.shape());
  expect_type_of(q_rope, q);
  expect_shape(q_rope, {q.size(0), q.size(1), kRopeSize}, "[tokens, heads, 64]");
  return static_cast<int>(q.size(2));
}

void check_latent_caches(const Tensor& latents, const Tensor& ropes, const Tensor& q) {
  expect_rank(latents, 3, "[pages, page_size, latent_size]");
  expect_shape(latents, {latents.size(0), latents.size(1), q.size(2)}, "[pages, page_size, latent_size]");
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
  params.is_latent = true;
  params.head_size = check_queries(q, q_rope);
  check_latent_caches(latents, ropes, q);
  check_requests(call, q, params);
  check_page_table(call, latents, params);
  check_softmax(call, params);
  for (const char* scale : {"q_scale", "kv_scale"}) {
    expect_float(call.tensor(scale));
    expect_one_element(call.tensor(scale));
  }
  check_destinations(call, q, q.shape().without_last(), "[tokens, heads]");
  if (!call.runs_kernels()) return;

  if (!bind_rows(call, q, params)) return;
  bind_page_table(call, params);
  params.k = cache_rows(ropes);
  params.v = cache_rows(latents);
  params.k_scale = params.v_scale = floats(kv_scale);
  params.q_rope = query_rows(call, q_rope, params);
  decode(params, call.gpu());
}

}  // namespace decodeops::attention
