// Checks and allocation of flash_decode and gqa_paged_decode, which differ only in how they find keys.
#include <algorithm>

#include "attention/decode_arguments.h"
#include "attention/ops.h"
#include "binding/checks.h"
#include "binding/to_views.h"

namespace decodeops::attention {
namespace {

using namespace binding;

// The optional tensors that both ops take.
struct Options {
  explicit Options(Call& call)
      : q_scale(call.tensor("q_scale")),
        k_scale(call.tensor("k_scale")),
        v_scale(call.tensor("v_scale")),
        sinks(call.tensor("sinks")),
        alibi_slopes(call.tensor("alibi_slopes")) {}

  const Tensor &q_scale, &k_scale, &v_scale, &sinks, &alibi_slopes;
};

void check_heads(const Tensor& q, const Tensor& k, const Options& options, DecodeParams& params) {
  params.kv_heads = expect_count(k, "heads", k.rank() == 3 ? 1 : k.size(2), 1, kMaxHeads);
  check_head_groups(q, k, params.kv_heads);
  for (const Tensor* scale : {&options.q_scale, &options.k_scale, &options.v_scale})
    check_cache_scale(*scale, params.kv_heads);
  for (const Tensor* per_head : {&options.sinks, &options.alibi_slopes}) {
    expect_float(*per_head);
    expect_shape(*per_head, {params.q_heads}, "[q_heads]");
  }
}

void check_scalars(const Call& call, DecodeParams& params) {
  check_softmax(call, params);
  params.soft_cap = expect_soft_cap(call);
  if (const std::optional<int64_t> window = call.integer("window")) {
    if (*window < 1) call.label("window").must_be("at least 1, got ", *window);
    params.window = static_cast<int>(std::min<int64_t>(*window, kMaxLength));
  }
}

// Checks all but the page table, and returns the sizes and scalars.
DecodeParams check_decode(Call& call, const Tensor& q, const Tensor& k, const Tensor& v,
                          const Options& options) {
  DecodeParams params;
  params.head_size = check_token_rows(q, true);
  check_caches(k, v, q);
  check_requests(call, q, params);
  check_heads(q, k, options, params);
  check_scalars(call, params);
  check_destinations(call, q, q.shape().without_last(), "[tokens, heads]");
  return params;
}

void launch_decode(Call& call, Tensor& q, const Tensor& k, const Tensor& v, const Options& options,
                   DecodeParams& params) {
  if (!bind_rows(call, q, params)) return;
  params.k = cache_rows(k);
  params.v = cache_rows(v);
  params.k_scale = floats(options.k_scale);
  params.v_scale = floats(options.v_scale);
  params.sinks = floats(options.sinks);
  params.alibi_slopes = floats(options.alibi_slopes);
  decode(params, call.gpu());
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
  Tensor& seq_starts = call.tensor("seq_starts");
  expect_indices(seq_starts);
  expect_shape(seq_starts, {params.requests}, "[requests]");
  if (!call.runs_kernels()) return;

  params.table.starts = indices(seq_starts);
  launch_decode(call, q, k, v, options, params);
}

void gqa_paged_decode_op(Call& call) {
  Tensor& q = call.tensor("q");
  const Tensor& k = call.tensor("k_cache");
  const Tensor& v = call.tensor("v_cache");
  const Options options(call);

  expect_rank(k, 4, "[pages, page_size, kv_heads, head_size]");
  DecodeParams params = check_decode(call, q, k, v, options);
  check_page_table(call, k, params);
  if (!call.runs_kernels()) return;

  bind_page_table(call, params);
  launch_decode(call, q, k, v, options, params);
}

}  // namespace decodeops::attention
