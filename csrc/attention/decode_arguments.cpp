#include "attention/decode_arguments.h"

#include "attention/ops.h"
#include "binding/checks.h"
#include "binding/to_views.h"

namespace decodeops::attention {

using namespace binding;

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

void check_softmax(const Call& call, DecodeParams& params) {
  params.sm_scale = expect_sm_scale(call, params.head_size);
  params.lse_base2 = call.flag("lse_base2");
  params.batch_invariant = call.flag("batch_invariant");
}

Rows<2> query_rows(Call& call, Tensor& q, const DecodeParams& params) {
  // fp16 holds the same values exactly.
  if (q.type() == Type::e4m3 && !multiplies_fp8(params, call.gpu().device)) {
    Tensor wide = Tensor::allocate(q.shape(), Type::f16, q.device(), q.label());
    wide.copy_from(q);
    q = std::move(wide);
  }
  return aligned_rows<2>(q, kVectorBytes);
}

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

void bind_page_table(Call& call, DecodeParams& params) {
  Tensor& kv_indptr = call.tensor("kv_indptr");
  Tensor& kv_indices = call.tensor("kv_indices");
  params.table.indptr = indices(kv_indptr);
  params.table.pages = indices(kv_indices);
  params.table.width = kv_indices.size(-1);
  params.table.row_stride = kv_indptr ? 0 : kv_indices.stride(0);
}

Rows<3> cache_rows(const Tensor& cache) {
  Rows<3> view = rows<3>(cache);
  if (cache.rank() == 3) view.stride[2] = 0;  // One head, with no dimension for it
  return view;
}

}  // namespace decodeops::attention
