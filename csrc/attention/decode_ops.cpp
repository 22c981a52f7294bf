// Checks and allocation of flash_decode and gqa_paged_decode, which differ only in how they find keys.
#include <algorithm>
#include <cmath>

#include "attention/kernels.h"
#include "attention/ops.h"
#include "binding/checks.h"
#include "binding/to_views.h"

namespace decodeops::attention {
namespace {

using namespace binding;

// The optional tensors that both ops take.
struct Options {
  explicit Options(Call& call)
      : seq_lens(call.tensor("seq_lens")),
        q_indptr(call.tensor("q_indptr")),
        tree_mask(call.tensor("tree_mask")),
        k_scale(call.tensor("k_scale")),
        v_scale(call.tensor("v_scale")),
        sinks(call.tensor("sinks")),
        alibi_slopes(call.tensor("alibi_slopes")) {}

  Tensor &seq_lens, &q_indptr;
  const Tensor &tree_mask, &k_scale, &v_scale, &sinks, &alibi_slopes;
};

// Works out the requests, and how q's tokens are divided among them.
void check_requests(const Call& call, const Tensor& q, const Options& options, DecodeParams& params) {
  const int64_t max_q_len = *call.integer("max_q_len");
  if (!options.q_indptr) {
    if (max_q_len != 1) call.label("max_q_len").must_be("1 without q_indptr, got ", max_q_len);
    if (options.tree_mask) options.tree_mask.label().must_be("None without q_indptr, got a tensor");
    params.requests = params.tokens = expect_count(q, "requests", q.size(0), 0, kMaxRequests);
    return;
  }
  expect_indices(options.q_indptr);
  expect_rank(options.q_indptr, 1, "[requests + 1]");
  params.requests =
      expect_count(options.q_indptr, "entries", options.q_indptr.size(0), 1, kMaxRequests + 1) - 1;
  params.tokens = expect_count(q, "tokens", q.size(0), 0, kMaxRequests * kMaxQueryTokens);
  if (max_q_len < 1 || max_q_len > kMaxQueryTokens) {
    call.label("max_q_len").must_be("from 1 to ", kMaxQueryTokens, ", got ", max_q_len);
  }
  params.max_q_len = static_cast<int>(max_q_len);
  expect_type(options.tree_mask, {Type::boolean});
  expect_shape(options.tree_mask, {params.tokens, max_q_len}, "[tokens, max_q_len]");
}

void check_heads(const Tensor& q, const Tensor& k, const Options& options, DecodeParams& params) {
  params.q_heads = static_cast<int>(q.size(1));
  expect_count(q, "heads over all its tokens", int64_t{params.tokens} * params.q_heads, 0, kMaxInt);
  params.kv_heads = expect_count(k, "heads", k.rank() == 3 ? 1 : k.size(2), 1, kMaxHeads);
  if (params.q_heads % params.kv_heads != 0) {
    q.label().must_be("of a number of heads that is a multiple of ", k.label().argument, "'s ",
                      params.kv_heads, ", got ", params.q_heads);
  }
  check_cache_scale(options.k_scale, params.kv_heads);
  check_cache_scale(options.v_scale, params.kv_heads);
  for (const Tensor* per_head : {&options.sinks, &options.alibi_slopes}) {
    expect_float(*per_head);
    expect_shape(*per_head, {params.q_heads}, "[q_heads]");
  }
}

void check_scalars(const Call& call, DecodeParams& params) {
  const double sm_scale = call.real("sm_scale").value_or(1 / std::sqrt(params.head_size));
  params.sm_scale = static_cast<float>(sm_scale);
  if (!std::isfinite(params.sm_scale)) call.label("sm_scale").must_be("finite in float32, got ", sm_scale);

  if (const std::optional<double> soft_cap = call.real("soft_cap")) {
    params.soft_cap = static_cast<float>(*soft_cap);
    if (params.soft_cap < 0 || !std::isnormal(params.soft_cap) || *soft_cap > 1e30) {
      call.label("soft_cap").must_be("positive in float32 and at most 1e30, got ", *soft_cap);
    }
  }
  if (const std::optional<int64_t> window = call.integer("window")) {
    if (*window < 1) call.label("window").must_be("at least 1, got ", *window);
    params.window = static_cast<int>(std::min<int64_t>(*window, kMaxLength));
  }
  params.lse_base2 = call.flag("lse_base2");
  params.batch_invariant = call.flag("batch_invariant");
}

// Checks all but the page table, and returns the sizes and scalars.
DecodeParams check_decode(const Call& call, const Tensor& q, const Tensor& k, const Tensor& v,
                          const Options& options) {
  DecodeParams params;
  params.head_size = check_token_rows(q);
  check_caches(k, v, q);
  check_requests(call, q, options, params);
  check_heads(q, k, options, params);
  check_scalars(call, params);
  expect_indices(options.seq_lens);
  expect_shape(options.seq_lens, {params.requests}, "[requests]");
  check_destinations(call, q, q.shape().without_last(), "[tokens, heads]");
  return params;
}

Rows<3> cache_rows(const Tensor& cache) {
  Rows<3> view = rows<3>(cache);
  if (cache.rank() == 3) view.stride[2] = 0;  // One head, with no dimension for it
  return view;
}

void launch_decode(Call& call, Tensor& q, const Tensor& k, const Tensor& v, const Options& options,
                   DecodeParams& params) {
  // Some blocks are still reading q when others write their output.
  const Tensor& wanted = call.destination(kOut);
  const bool directly_writable = wanted.has_rows_aligned_to(kVectorBytes) && !wanted.may_overlap(q);
  const Tensor& out = call.output(kOut, q.shape(), q.type(), directly_writable);
  const Tensor& lse = call.output(kLse, q.shape().without_last(), Type::f32);
  if (out.elements() == 0) return;

  align_rows(q, kVectorBytes);
  params.q = rows<2>(q);
  params.k = cache_rows(k);
  params.v = cache_rows(v);
  params.out = rows<2>(out);
  params.lse = strided<float, 2>(lse);
  params.table.lengths = indices(options.seq_lens);
  params.q_indptr = indices(options.q_indptr);
  params.tree_mask = strided<const uint8_t, 2>(options.tree_mask);
  params.k_scale = floats(options.k_scale);
  params.v_scale = floats(options.v_scale);
  params.sinks = floats(options.sinks);
  params.alibi_slopes = floats(options.alibi_slopes);
  decode(params, call.gpu());
}

void check_page_table(const Call& call, const Tensor& kv_indptr, const Tensor& kv_indices,
                      const Tensor& seq_lens, const DecodeParams& params) {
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
  if (!seq_lens && !(kv_indptr && params.table.page_size == 1)) {
    call.label("seq_lens").must_be("given unless there is a kv_indptr and the page size is 1, got None");
  }
}

}  // namespace

void flash_decode_op(Call& call) {
  Tensor& q = call.tensor("q");
  const Tensor& k = call.tensor("k");
  const Tensor& v = call.tensor("v");
  const Options options(call);

  if (k.rank() != 3)
    expect_rank(k, 4, "[requests, length, kv_heads, head_size] or [requests, length, head_size]");
  DecodeParams params = check_decode(call, q, k, v, options);
  if (k.size(0) != params.requests) {
    k.label().must_be("of a shape that starts with the ", params.requests, " requests, got ", k.shape());
  }
  params.table.width = 1;
  params.table.page_count = params.requests;
  params.table.page_size = expect_count(k, "tokens per request", k.size(1), 0, kMaxLength);
  if (!call.runs_kernels()) return call.run_reference();

  launch_decode(call, q, k, v, options, params);
}

void gqa_paged_decode_op(Call& call) {
  Tensor& q = call.tensor("q");
  const Tensor& k = call.tensor("k_cache");
  const Tensor& v = call.tensor("v_cache");
  Tensor& kv_indptr = call.tensor("kv_indptr");
  Tensor& kv_indices = call.tensor("kv_indices");
  const Options options(call);

  expect_rank(k, 4, "[pages, page_size, kv_heads, head_size]");
  DecodeParams params = check_decode(call, q, k, v, options);
  params.table.page_count = expect_count(k, "pages", k.size(0), 0, kMaxInt);
  params.table.page_size = expect_count(k, "tokens per page", k.size(1), 1, kMaxLength);
  check_page_table(call, kv_indptr, kv_indices, options.seq_lens, params);
  if (!call.runs_kernels()) return call.run_reference();

  params.table.indptr = indices(kv_indptr);
  params.table.pages = indices(kv_indices);
  params.table.width = kv_indices.size(-1);
  params.table.row_stride = kv_indptr ? 0 : kv_indices.stride(0);
  launch_decode(call, q, k, v, options, params);
}

}  // namespace decodeops::attention
