// Checks and allocation of flash_decode, gqa_paged_decode and mla_paged_decode.
#include <algorithm>

#include "attention/kernels.h"
#include "attention/ops.h"
#include "binding/checks.h"
#include "binding/to_views.h"

namespace decodeops::attention {
namespace {

using namespace binding;

// Works out the requests, and how q's tokens are divided among them.
void check_requests(Call& call, const Tensor& q, DecodeParams& params) {
  const Tensor& q_indptr = call.tensor("q_indptr");
  const Tensor& tree_mask = call.tensor("tree_mask");
  const Tensor& seq_lens = call.tensor("seq_lens");
  if (q_indptr) {
    expect_indices(q_indptr);
    expect_rank(q_indptr, 1, "[requests + 1]");
    params.requests = expect_count(q_indptr, "entries", q_indptr.size(0), 1, kMaxRequests + 1) - 1;
    params.tokens = expect_count(q, "tokens", q.size(0), 0, kMaxTokens);
    params.max_q_len = expect_within(call, "max_q_len", 1, kMaxTokens);
    if (tree_mask && params.max_q_len > kMaxTreeTokens)
      call.label("max_q_len")
          .must_be("at most ", kMaxTreeTokens, " with a tree_mask, got ", params.max_q_len);
    expect_type(tree_mask, {Type::boolean});
    expect_shape(tree_mask, {params.tokens, params.max_q_len}, "[tokens, max_q_len]");
  } else {
    const int64_t max_q_len = *call.integer("max_q_len");
    if (max_q_len != 1) call.label("max_q_len").must_be("1 without q_indptr, got ", max_q_len);
    if (tree_mask) tree_mask.label().must_be("None without q_indptr, got a tensor");
    params.requests = params.tokens = expect_count(q, "requests", q.size(0), 0, kMaxRequests);
  }
  params.q_heads = static_cast<int>(q.size(1));
  expect_count(q, "heads over all its tokens", int64_t{params.tokens} * params.q_heads, 0, kMaxInt);
  expect_indices(seq_lens);
  expect_shape(seq_lens, {params.requests}, "[requests]");
}

// Against the requests, and a cache whose first dimensions are [pages, page_size].
// What all three ops end their checks with.
void check_softmax(const Call& call, const Tensor& q, DecodeParams& params) {
  params.sm_scale = expect_sm_scale(call, params.head_size);
  params.lse_base2 = call.flag("lse_base2");
  params.batch_invariant = call.flag("batch_invariant");
  check_destinations(call, q, q.shape().without_last(), "[tokens, heads]");
}

// May replace q with a copy that the kernels can read.
Rows<2> query_rows(Call& call, Tensor& q, const DecodeParams& params) {
  // fp16 holds the same values exactly.
  if (q.type() == Type::e4m3 && !multiplies_fp8(params, call.gpu().device)) {
    Tensor wide = Tensor::allocate(q.shape(), Type::f16, q.device(), q.label());
    wide.copy_from(q);
    q = std::move(wide);
  }
  return aligned_rows<2>(q, kVectorBytes);
}

// Allocates the results, and fills in their views and those of q and the requests. Returns whether there is
// anything to compute.
bool bind_rows(Call& call, Tensor& q, DecodeParams& params) {
  const bool directly_writable = call.destination(kOut).has_rows_aligned_to(kVectorBytes);
  const Tensor& out = call.output(kOut, q.shape(), result_type(q), directly_writable);
  const Tensor& lse = call.output(kLse, q.shape().without_last(), Type::f32);
  if (out.elements() == 0) return false;

  params.q = query_rows(call, q, params);
  params.q_scale = floats(call.tensor("q_scale"));
  params.out = rows<2>(out);
  params.lse = strided<float, 2>(lse);
  params.table.lengths = indices(call.tensor("seq_lens"));
  params.q_indptr = indices(call.tensor("q_indptr"));
  params.tree_mask = strided<const uint8_t, 2>(call.tensor("tree_mask"));
  return true;
}

Rows<3> cache_rows(const Tensor& cache) {
  Rows<3> view = rows<3>(cache);
  if (cache.rank() == 3) view.stride[2] = 0;  // One head, with no dimension for it
  return view;
}

// For flash_decode and gqa_paged_decode. Checks all but the page table, and returns the sizes and scalars.
DecodeParams check_heads(Call& call, const Tensor& q, const Tensor& k, const Tensor& v) {
  DecodeParams params;
  params.head_size = check_token_rows(q, true);
  check_caches(k, v, q);
  check_requests(call, q, params);
  params.kv_heads = expect_count(k, "heads", k.rank() == 3 ? 1 : k.size(2), 1, kMaxHeads);
  check_head_groups(q, k, params.kv_heads);
  for (const char* scale : {"q_scale", "k_scale", "v_scale"})
    check_cache_scale(call.tensor(scale), params.kv_heads);
  for (const char* per_head : {"sinks", "alibi_slopes"}) {
    expect_float(call.tensor(per_head));
    expect_shape(call.tensor(per_head), {params.q_heads}, "[q_heads]");
  }
  params.soft_cap = expect_soft_cap(call);
  if (const std::optional<int64_t> window = call.integer("window")) {
    if (*window < 1) call.label("window").must_be("at least 1, got ", *window);
    params.window = static_cast<int>(std::min<int64_t>(*window, kMaxLength));
  }
  check_softmax(call, q, params);
  return params;
}

void launch_heads(Call& call, Tensor& q, const Tensor& k, const Tensor& v, DecodeParams& params) {
  if (!bind_rows(call, q, params)) return;
  params.k = cache_rows(k), params.k_scale = floats(call.tensor("k_scale"));
  params.v = cache_rows(v), params.v_scale = floats(call.tensor("v_scale"));
  params.sinks = floats(call.tensor("sinks"));
  params.alibi_slopes = floats(call.tensor("alibi_slopes"));
  decode(params, call.gpu());
}

// Returns the latent's size.
int check_latent_queries(const Tensor& q, const Tensor& q_rope) {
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

void check_page_table(Call& call, const Tensor& cache, DecodeParams& params) {
  const Tensor& kv_indptr = call.tensor("kv_indptr");
  const Tensor& kv_indices = call.tensor("kv_indices");
  params.table.page_count = expect_count(cache, "pages", cache.size(0), 0, kMaxInt);
  params.table.page_size = expect_count(cache, "tokens per page", cache.size(1), 1, kMaxLength);
  expect_indices(kv_indptr);
  expect_shape(kv_indptr, {params.requests + 1}, "[requests + 1]");
  expect_indices(kv_indices);
  if (kv_indptr) {
    expect_rank(kv_indices, 1, "[entries] when kv_indptr is given");
  } else {
    expect_rank(kv_indices, 2, "[requests, max_pages] when kv_indptr is None");
    expect_shape(kv_indices, {params.requests, kv_indices.size(1)}, "[requests, max_pages]");
  }
  expect_count(kv_indices, "entries in a row", kv_indices.size(-1), 0, kMaxInt);
  if (!call.tensor("seq_lens") && !(kv_indptr && params.table.page_size == 1)) {
    call.label("seq_lens").must_be("given unless there is a kv_indptr and the page size is 1, got None");
  }
}

void bind_page_table(Call& call, DecodeParams& params) {
  Tensor& kv_indptr = call.tensor("kv_indptr");
  Tensor& kv_indices = call.tensor("kv_indices");
  params.table.indptr = indices(kv_indptr);
  params.table.pages = indices(kv_indices);
  params.table.width = kv_indices.size(-1);
  params.table.row_stride = kv_indptr ? 0 : kv_indices.stride(0);
}

void flash_decode_op(Call& call) {
  Tensor& q = call.tensor("q");
  const Tensor& k = call.tensor("k");
  const Tensor& v = call.tensor("v");

  if (k.rank() != 3)
    expect_rank(k, 4, "[requests, length, kv_heads, head_size] or [requests, length, head_size]");
  DecodeParams params = check_heads(call, q, k, v);
  if (k.size(0) != params.requests) {
    k.label().must_be("of a shape that starts with the ", params.requests, " requests, got ", k.shape());
  }
  params.table.width = 1;
  params.table.page_count = params.requests;
  params.table.page_size = expect_count(k, "tokens per request", k.size(1), 0, kMaxLength);
  Tensor& seq_starts = call.tensor("seq_starts");
  expect_indices(seq_starts);
  expect_shape(seq_starts, {params.requests}, "[requests]");
  if (!call.runs_kernels()) return;

  params.table.starts = indices(seq_starts);
  launch_heads(call, q, k, v, params);
}

void gqa_paged_decode_op(Call& call) {
  Tensor& q = call.tensor("q");
  const Tensor& k = call.tensor("k_cache");
  const Tensor& v = call.tensor("v_cache");

  expect_rank(k, 4, "[pages, page_size, kv_heads, head_size]");
  DecodeParams params = check_heads(call, q, k, v);
  check_page_table(call, k, params);
  if (!call.runs_kernels()) return;

  bind_page_table(call, params);
  launch_heads(call, q, k, v, params);
}

void mla_paged_decode_op(Call& call) {
  Tensor& q = call.tensor("q");
  Tensor& q_rope = call.tensor("q_rope");
  const Tensor& latents = call.tensor("latent_cache");
  const Tensor& ropes = call.tensor("rope_cache");
  const Tensor& kv_scale = call.tensor("kv_scale");

  DecodeParams params;
  params.kv_heads = 1;
  params.is_latent = true;
  params.head_size = check_latent_queries(q, q_rope);
  check_latent_caches(latents, ropes, q);
  check_requests(call, q, params);
  check_page_table(call, latents, params);
  for (const char* scale : {"q_scale", "kv_scale"}) {
    expect_float(call.tensor(scale));
    expect_one_element(call.tensor(scale));
  }
  check_softmax(call, q, params);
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
