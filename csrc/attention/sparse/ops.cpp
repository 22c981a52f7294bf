// Schemas, checks and allocation of the sparse family.
#include "attention/ops.h"

#include "attention/sparse/kernels.h"
#include "binding/checks.h"
#include "binding/registry.h"
#include "binding/to_views.h"

namespace decodeops::attention::sparse {
namespace {

using namespace binding;

int groups_of(int queries) { return (queries + kGroupQueries - 1) / kGroupQueries; }

IndexTensor check_index_tensor(Call& call, const char* name, Dims shape, const char* layout) {
  const Indices entries = check_indices(call, name, shape, layout);
  const Tensor& tensor = call.tensor(name);  // Which may be a copy now, with other strides
  return {entries, {tensor.stride(0), tensor.stride(1), tensor.stride(2)}};
}

int check_width(const Tensor& tensor, int rank, const char* layout) {
  expect_rank(tensor, rank, layout);
  return expect_count(tensor, "entries in a row", tensor.size(-1), 0, kMaxListWidth);
}

void vertical_slash_indices_op(Call& call) {
  const Tensor& verticals = call.tensor("verticals");
  const char* layout = "[requests, heads, choices]";
  IndicesParams params;
  params.vertical_width = check_width(verticals, 3, layout);
  params.slash_width = check_width(call.tensor("slashes"), 3, layout);
  params.requests = expect_count(verticals, "requests", verticals.size(0), 0, kMaxRequests);
  params.heads = expect_count(verticals, "heads", verticals.size(1), 1, kMaxHeads);
  params.verticals = check_index_tensor(call, "verticals", verticals.shape(), layout);
  params.slashes =
      check_index_tensor(call, "slashes", {params.requests, params.heads, params.slash_width}, layout);
  params.q_lens = check_indices(call, "q_lens", {params.requests}, "[requests]");
  params.kv_lens = check_indices(call, "kv_lens", {params.requests}, "[requests]");
  params.vertical_counts = check_indices(call, "vertical_counts", {params.heads}, "[heads]");
  params.slash_counts = check_indices(call, "slash_counts", {params.heads}, "[heads]");
  params.causal = call.flag("causal");
  params.max_q_len = expect_within(call, "max_q_len", 0, kMaxLength);
  if (!call.runs_kernels()) return;

  params.groups = groups_of(params.max_q_len);
  const auto output = [&](size_t result, Dims shape) {
    return static_cast<int*>(call.output(result, shape, Type::i32).data());
  };
  params.block_count = output(0, {params.requests, params.heads, params.groups});
  params.block_offset = output(1, {params.requests, params.heads, params.groups, params.slash_width});
  params.column_count = output(2, {params.requests, params.heads, params.groups});
  params.column_index = output(3, {params.requests, params.heads, params.groups, params.vertical_width});
  if (params.requests > 0 && params.groups > 0) vertical_slash_indices(params, call.gpu());
}

// Checks q, k, v and the indptrs, which say whether the requests are packed along one dimension.
void check_tokens(Call& call, AttentionParams& params) {
  const Tensor &q = call.tensor("q"), &k = call.tensor("k"), &v = call.tensor("v");
  const Tensor &q_indptr = call.tensor("q_indptr"), &kv_indptr = call.tensor("kv_indptr");
  if (q_indptr && !kv_indptr) call.label("kv_indptr").must_be("given with q_indptr, got None");
  if (kv_indptr && !q_indptr) call.label("q_indptr").must_be("given with kv_indptr, got None");

  expect_type(q, {Type::f16, Type::bf16});
  const char* layout = q_indptr ? "[tokens, heads, head_size] with q_indptr"
                                : "[requests, tokens, heads, head_size] without q_indptr";
  for (const Tensor* rows : {&q, &k, &v}) {
    expect_type_of(*rows, q);
    expect_rank(*rows, q_indptr ? 3 : 4, layout);
  }
  if (q_indptr) {
    expect_rank(q_indptr, 1, "[requests + 1]");
    params.requests = expect_count(q_indptr, "entries", q_indptr.size(0), 1, kMaxRequests + 1) - 1;
    params.q_indptr = check_indices(call, "q_indptr", {params.requests + 1}, "[requests + 1]");
    params.kv_indptr = check_indices(call, "kv_indptr", {params.requests + 1}, "[requests + 1]");
    expect_shape(k, {k.size(0), k.size(1), q.size(2)}, "[tokens, kv_heads, head_size]");
  } else {
    params.requests = expect_count(q, "requests", q.size(0), 0, kMaxRequests);
    expect_shape(k, {q.size(0), k.size(1), k.size(2), q.size(3)}, "[requests, tokens, kv_heads, head_size]");
  }
  expect_shape_of(v, k);

  params.q_tokens = expect_count(q, "tokens", q.size(-3), 0, kMaxLength);
  params.kv_tokens = expect_count(k, "tokens", k.size(-3), 0, kMaxLength);
  params.q_heads = expect_count(q, "heads", q.size(-2), 1, kMaxHeads);
  params.kv_heads = expect_count(k, "heads", k.size(-2), 1, kMaxHeads);
  check_head_groups(q, k, params.kv_heads);
  params.head_size = check_head_size(q, kMaxHeadSize);
}

List check_list(Call& call, const char* counts, const char* entries, const AttentionParams& params) {
  const char* layout = "[requests, q_heads, groups, entries]";
  const int width = check_width(call.tensor(entries), 4, layout);
  return {check_index_tensor(call, counts, {params.requests, params.q_heads, params.groups},
                             "[requests, q_heads, groups]"),
          check_index_tensor(call, entries, {params.requests, params.q_heads, params.groups, width}, layout),
          width};
}

// Packed requests lack the first dimension.
Rows<3> token_rows(const Tensor& tensor) {
  return {
      tensor.data(), {broadcast_stride(tensor, -4), tensor.stride(-3), tensor.stride(-2)}, dtype_of(tensor)};
}

void sparse_attention_op(Call& call) {
  Tensor &q = call.tensor("q"), &k = call.tensor("k"), &v = call.tensor("v");
  const Tensor& slopes = call.tensor("alibi_slopes");

  AttentionParams params;
  check_tokens(call, params);
  const Tensor& block_count = call.tensor("block_count");
  expect_rank(block_count, 3, "[requests, q_heads, groups]");
  params.groups = call.tensor("q_indptr")
                      ? expect_count(block_count, "groups", block_count.size(2), 0, groups_of(kMaxLength))
                      : groups_of(params.q_tokens);
  params.blocks = check_list(call, "block_count", "block_offset", params);
  params.columns = check_list(call, "column_count", "column_index", params);
  params.sm_scale = expect_sm_scale(call, params.head_size);
  params.soft_cap = expect_soft_cap(call);
  expect_float(slopes);
  slopes.rank() == 2 ? expect_shape(slopes, {params.requests, params.q_heads}, "[requests, q_heads]")
                     : expect_shape(slopes, {params.q_heads}, "[requests, q_heads] or [q_heads]");
  check_out_and_lse(call, q, q.shape().without_last(), "[..., heads]");
  if (!call.runs_kernels()) return;

  const bool directly_writable = call.destination(kOut).has_rows_aligned_to(kVectorBytes);
  const Tensor& out = call.output(kOut, q.shape(), q.type(), directly_writable);
  const Tensor& lse = call.output(kLse, q.shape().without_last(), Type::f32);
  if (out.elements() == 0) return;

  for (Tensor* rows : {&q, &k, &v}) align_rows(*rows, kVectorBytes);
  params.q = token_rows(q), params.out = token_rows(out);
  params.k = token_rows(k), params.v = token_rows(v);
  params.lse.data = static_cast<float*>(lse.data());
  for (int i = 0; i < 3; ++i) params.lse.stride[i] = broadcast_stride(lse, i - 3);
  params.alibi_slopes = floats(slopes);
  params.alibi_request_stride = broadcast_stride(slopes, -2);
  params.causal = call.flag("causal");
  params.lse_base2 = call.flag("lse_base2");
  sparse_attention(params, call.gpu());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(DECODEOPS_NAMESPACE, m) {
  define<vertical_slash_indices_op>(
      m,
      "vertical_slash_indices(Tensor verticals, Tensor slashes, Tensor q_lens, Tensor kv_lens, "
      "SymInt max_q_len, *, bool causal=True, Tensor? vertical_counts=None, Tensor? slash_counts=None) "
      "-> (Tensor, Tensor, Tensor, Tensor)");
  define_with_out_form<sparse_attention_op>(
      m,
      "sparse_attention(Tensor q, Tensor k, Tensor v, Tensor block_count, Tensor block_offset, "
      "Tensor column_count, Tensor column_index, float? sm_scale=None, *, bool causal=True, "
      "Tensor? q_indptr=None, Tensor? kv_indptr=None, float? soft_cap=None, Tensor? alibi_slopes=None, "
      "bool lse_base2=False) -> (Tensor, Tensor)",
      "Tensor(a!) out, Tensor(b!)? lse");
}

}  // namespace decodeops::attention::sparse
