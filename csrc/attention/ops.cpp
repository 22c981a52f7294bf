// Schemas, checks and allocation of the attention family.
#include "attention/ops.h"

#include <algorithm>
#include <array>
#include <utility>

#include "binding/checks.h"
#include "binding/latent_rows.h"
#include "binding/registry.h"
#include "binding/to_views.h"

namespace decodeops::attention {

using namespace binding;

Indices check_indices(Call& call, const char* name, Dims shape, const char* layout) {
  Tensor& tensor = call.tensor(name);
  expect_indices(tensor);
  expect_shape(tensor, shape, layout);
  return call.runs_kernels() ? indices(tensor) : Indices();
}

void check_page_table(Call& call, const Tensor& cache, DecodeParams& params, const char* lengths) {
  const Tensor &kv_indptr = call.tensor("kv_indptr"), &kv_indices = call.tensor("kv_indices");
  PageTable& table = params.table;
  table.page_count = expect_count(cache, "pages", cache.size(0), 0, kMaxInt);
  table.page_size = expect_count(cache, "tokens per page", cache.size(1), 1, kMaxLength);
  table.indptr = check_indices(call, "kv_indptr", {params.requests + 1}, "[requests + 1]");
  kv_indptr ? expect_rank(kv_indices, 1, "[entries] when kv_indptr is given")
            : expect_rank(kv_indices, 2, "[requests, max_pages] when kv_indptr is None");
  table.width = expect_count(kv_indices, "entries in a row", kv_indices.size(-1), 0, kMaxInt);
  table.pages =
      kv_indptr ? check_indices(call, "kv_indices", {table.width}, "[entries]")
                : check_indices(call, "kv_indices", {params.requests, table.width}, "[requests, max_pages]");
  table.row_stride = broadcast_stride(kv_indices, -2);
  if (!call.tensor(lengths) && !(kv_indptr && table.page_size == 1))
    call.label(lengths).must_be("given unless there is a kv_indptr and the page size is 1, got None");
}

int expect_window(const Call& call) {
  const int64_t window = call.integer("window").value_or(kMaxLength);
  if (window < 1) call.label("window").must_be("at least 1, got ", window);
  return static_cast<int>(std::min<int64_t>(window, kMaxLength));
}

namespace {

// check_out_and_lse, for kernels that write whole rows.
void check_destinations(const Call& call, const Tensor& model, Dims lse_shape, const char* lse_layout) {
  check_out_and_lse(call, model, lse_shape, lse_layout);
  const Tensor& out = call.destination(kOut);
  if (!out.has_rows_aligned_to(1))
    out.label().must_be("laid out with an innermost stride of 1, got strides ", out.strides());
}

// Works out the requests, and how q's tokens are divided among them.
void check_requests(Call& call, const Tensor& q, DecodeParams& params) {
  const Tensor &q_indptr = call.tensor("q_indptr"), &tree_mask = call.tensor("tree_mask");
  if (q_indptr) {
    expect_rank(q_indptr, 1, "[requests + 1]");
    params.requests = expect_count(q_indptr, "entries", q_indptr.size(0), 1, kMaxRequests + 1) - 1;
    params.q_indptr = check_indices(call, "q_indptr", q_indptr.shape(), "[requests + 1]");
    params.tokens = expect_count(q, "tokens", q.size(0), 0, kMaxTokens);
    params.max_q_len = expect_within(call, "max_q_len", 1, kMaxTokens);
    if (tree_mask && params.max_q_len > kMaxTreeTokens)
      call.label("max_q_len")
          .must_be("at most ", kMaxTreeTokens, " with a tree_mask, got ", params.max_q_len);
    expect_type(tree_mask, {Type::boolean});
    expect_shape(tree_mask, {params.tokens, params.max_q_len}, "[tokens, max_q_len]");
    params.tree_mask = strided<const uint8_t, 2>(tree_mask);
  } else {
    const int64_t max_q_len = *call.integer("max_q_len");
    if (max_q_len != 1) call.label("max_q_len").must_be("1 without q_indptr, got ", max_q_len);
    if (tree_mask) tree_mask.label().must_be("None without q_indptr, got a tensor");
    params.requests = params.tokens = expect_count(q, "requests", q.size(0), 0, kMaxRequests);
  }
  params.q_heads = static_cast<int>(q.size(1));
  expect_count(q, "heads over all its tokens", int64_t{params.tokens} * params.q_heads, 0, kMaxInt);
  params.table.lengths = check_indices(call, "seq_lens", {params.requests}, "[requests]");
}

// For flash_decode and gqa_paged_decode: all but the page table.
DecodeParams check_heads(Call& call, const Tensor& k, const Tensor& v) {
  const Tensor& q = call.tensor("q");
  DecodeParams params;
  params.head_size = check_token_rows(q, true);
  check_caches(k, v, q);
  check_requests(call, q, params);
  params.kv_heads = expect_count(k, "heads", k.rank() == 3 ? 1 : k.size(2), 1, kMaxHeads);
  check_head_groups(q, k, params.kv_heads);
  const auto scales = [&](const Tensor& scale) {
    check_cache_scale(scale, params.kv_heads);
    return floats(scale);
  };
  const auto per_head = [&](const Tensor& terms) {
    expect_float(terms);
    expect_shape(terms, {params.q_heads}, "[q_heads]");
    return floats(terms);
  };
  params.q_scale = scales(call.tensor("q_scale"));
  params.k_scale = scales(call.tensor("k_scale"));
  params.v_scale = scales(call.tensor("v_scale"));
  params.sinks = per_head(call.tensor("sinks"));
  params.alibi_slopes = per_head(call.tensor("alibi_slopes"));
  params.soft_cap = expect_soft_cap(call);
  params.window = expect_window(call);
  return params;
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

// What all these ops end with: the last checks, the results, and the launch.
void attend(Call& call, const Tensor& k, const Tensor& v, DecodeParams& params) {
  Tensor& q = call.tensor("q");
  params.sm_scale = expect_sm_scale(call, params.head_size);
  check_destinations(call, q, q.shape().without_last(), "[tokens, heads]");
  if (!call.runs_kernels()) return;

  const bool directly_writable = call.destination(kOut).has_rows_aligned_to(kVectorBytes);
  params.out = rows<2>(call.output(kOut, q.shape(), result_type(q), directly_writable));
  params.lse = strided<float, 2>(call.output(kLse, q.shape().without_last(), Type::f32));
  if (params.tokens == 0) return;
  params.q = query_rows(call, q, params);
  if (params.is_latent) params.q_rope = query_rows(call, call.tensor("q_rope"), params);
  params.k = rows<3>(k), params.v = rows<3>(v);
  if (k.rank() == 3) params.k.stride[2] = params.v.stride[2] = 0;  // One head, with no dimension for it
  params.lse_base2 = call.flag("lse_base2");
  params.batch_invariant = call.flag("batch_invariant");
  decode(params, call.gpu());
}

void flash_decode_op(Call& call) {
  const Tensor &k = call.tensor("k"), &v = call.tensor("v");
  if (k.rank() != 3)
    expect_rank(k, 4, "[requests, length, kv_heads, head_size] or [requests, length, head_size]");
  DecodeParams params = check_heads(call, k, v);
  if (k.size(0) != params.requests)
    k.label().must_be("of a shape that starts with the ", params.requests, " requests, got ", k.shape());
  params.table.width = 1;
  params.table.page_count = params.requests;
  params.table.page_size = expect_count(k, "tokens per request", k.size(1), 0, kMaxLength);
  params.table.starts = check_indices(call, "seq_starts", {params.requests}, "[requests]");
  attend(call, k, v, params);
}

void gqa_paged_decode_op(Call& call) {
  const Tensor &k = call.tensor("k_cache"), &v = call.tensor("v_cache");
  expect_rank(k, 4, "[pages, page_size, kv_heads, head_size]");
  DecodeParams params = check_heads(call, k, v);
  check_page_table(call, k, params);
  attend(call, k, v, params);
}

void mla_paged_decode_op(Call& call) {
  const Tensor &q = call.tensor("q"), &q_rope = call.tensor("q_rope");
  const Tensor &latents = call.tensor("latent_cache"), &ropes = call.tensor("rope_cache");
  expect_type(q, {Type::f16, Type::bf16, Type::e4m3});
  expect_rank(q, 3, "[tokens, heads, latent_size]");
  expect_count(q, "heads", q.size(1), 1, kMaxHeads);
  if (q.size(2) != 256 && q.size(2) != 512)
    q.label().must_be("of a latent size of 256 or 512, got ", q.shape());
  expect_type_of(q_rope, q);
  expect_shape(q_rope, {q.size(0), q.size(1), kRopeSize}, "[tokens, heads, 64]");
  expect_rank(latents, 3, "[pages, page_size, latent_size]");
  expect_shape(latents, {latents.size(0), latents.size(1), q.size(2)}, "[pages, page_size, latent_size]");
  expect_aligned_rows(latents, kVectorBytes);
  check_caches(latents, latents, q);  // The latents are both keys and values
  expect_type_of(ropes, latents);
  expect_shape(ropes, {latents.size(0), latents.size(1), kRopeSize}, "[pages, page_size, 64]");
  expect_aligned_rows(ropes, kVectorBytes);

  DecodeParams params;
  params.kv_heads = 1;
  params.is_latent = true;
  params.head_size = static_cast<int>(q.size(2));
  check_requests(call, q, params);
  check_page_table(call, latents, params);
  for (const char* scale : {"q_scale", "kv_scale"}) {
    expect_float(call.tensor(scale));
    expect_one_element(call.tensor(scale));
  }
  params.q_scale = floats(call.tensor("q_scale"));
  params.k_scale = params.v_scale = floats(call.tensor("kv_scale"));
  attend(call, ropes, latents, params);
}

// Each token is a request, whose block table is its list of slots.
void sparse_mla_decode_op(Call& call) {
  const Tensor &q = call.tensor("q"), &q_rope = call.tensor("q_rope");
  const Tensor &cache = call.tensor("cache"), &slots = call.tensor("slots");
  DecodeParams params;
  params.kv_heads = 1, params.head_size = PackedLatent::kSize, params.is_latent = true;
  expect_type(q, {Type::bf16});
  expect_rank(q, 3, "[tokens, heads, 512]");
  params.requests = params.tokens = expect_count(q, "tokens", q.size(0), 0, kMaxRequests);
  params.q_heads = expect_count(q, "heads", q.size(1), 1, kMaxInt / kMaxRequests);
  expect_shape(q, {params.tokens, params.q_heads, params.head_size}, "[tokens, heads, 512]");
  expect_type_of(q_rope, q);
  expect_shape(q_rope, {params.tokens, params.q_heads, kRopeSize}, "[tokens, heads, 64]");
  params.is_packed = check_latent_rows(cache);
  params.sparse_page_size = static_cast<int>(cache.size(1));

  PageTable& table = params.table;
  table.page_count = static_cast<int>(cache.size(0)), table.page_size = 1;
  expect_rank(slots, 2, "[tokens, k]");
  table.width =
      expect_count(slots, "slots in a row", slots.size(1), 0, kMaxLengthTimesRequests / kMaxRequests);
  table.pages = check_indices(call, "slots", {params.tokens, table.width}, "[tokens, k]");
  table.row_stride = slots.stride(0);
  table.lengths = check_indices(call, "counts", {params.tokens}, "[tokens]");
  attend(call, cache, cache, params);
}

// Reads the sizes off values of [tokens, ..., heads, head_size].
MergeParams check_parts(const Call& call, const Tensor& v, int rank, const char* layout) {
  expect_float(v);
  expect_rank(v, rank, layout);
  MergeParams params;
  params.heads = expect_count(v, "heads", v.size(-2), 0, kMaxHeads);
  params.rows = expect_count(v, "heads over all its tokens", v.size(0) * params.heads, 0, kMaxInt);
  params.head_size = expect_count(v, "elements per head", v.size(-1), 1, kMaxLength);
  params.lse_base2 = call.flag("lse_base2");
  return params;
}

State state_of(const Tensor& v, const Tensor& s, bool head_major = false) {
  State state = {{v.data(), {v.stride(0), v.stride(-2)}, dtype_of(v)}, {static_cast<float*>(s.data())}};
  if (s) state.s.stride[head_major] = s.stride(0), state.s.stride[!head_major] = s.stride(-1);
  return state;
}

void merge_state_op(Call& call) {
  Tensor &v_a = call.tensor("v_a"), &v_b = call.tensor("v_b");
  const Tensor &s_a = call.tensor("s_a"), &s_b = call.tensor("s_b");
  const bool head_major = call.flag("lse_head_major");
  MergeParams params = check_parts(call, v_a, 3, "[tokens, heads, head_size]");
  expect_type_of(v_b, v_a);
  expect_shape(v_b, v_a.shape(), "[tokens, heads, head_size]");
  const std::array<int64_t, 2> lse_shape{v_a.size(head_major ? 1 : 0), v_a.size(head_major ? 0 : 1)};
  const char* lse_layout = head_major ? "[heads, tokens]" : "[tokens, heads]";
  for (const Tensor* s : {&s_a, &s_b}) {
    expect_type(*s, {Type::f32});
    expect_shape(*s, lse_shape, lse_layout);
  }
  check_destinations(call, v_a, lse_shape, lse_layout);
  if (!call.runs_kernels()) return;

  const Tensor& out = call.output(kOut, v_a.shape(), v_a.type());
  params.out = state_of(out, call.output(kLse, lse_shape, Type::f32), head_major);
  if (params.rows == 0) return;
  for (Tensor* v : {&v_a, &v_b}) align_rows(*v, 1);
  params.first = state_of(v_a, s_a, head_major);
  params.second = state_of(v_b, s_b, head_major);
  merge_states(params, call.gpu());
}

void merge_states_op(Call& call) {
  Tensor &v = call.tensor("v"), &s = call.tensor("s");
  MergeParams params = check_parts(call, v, 4, "[tokens, parts, heads, head_size]");
  params.parts = expect_count(v, "parts", v.size(1), 0, kMaxLength);
  expect_type(s, {Type::f32});
  expect_shape(s, v.shape().without_last(), "[tokens, parts, heads]");
  if (!call.runs_kernels()) return;

  const Tensor& out = call.output(kOut, {v.size(0), params.heads, params.head_size}, v.type());
  params.out = state_of(out, call.output(kLse, {v.size(0), params.heads}, Type::f32));
  if (params.rows == 0) return;
  align_rows(v, 1);
  params.first = params.second = state_of(v, s);
  params.v_part_bytes = v.stride(1) * v.element_bytes(), params.s_part_stride = s.stride(1);
  params.second.v.data = static_cast<char*>(v.data()) + params.v_part_bytes;
  params.second.s.data += params.s_part_stride;
  merge_states(params, call.gpu());
}

void append_kv_op(Call& call) {
  check_cache_write(call);
  // Keys that are their own values need only one cache.
  const auto are_same = [&](const char* a, const char* b) {
    return call.tensor(a).is_same_view_as(call.tensor(b));
  };
  const Tensor &k_cache = call.tensor("k_cache"), &v_cache = call.tensor("v_cache");
  const bool has_one_cache = k_cache.elements() > 0 && k_cache.data() == v_cache.data();
  if (has_one_cache && !(are_same("k", "v") && are_same("k_scale", "v_scale")))
    v_cache.label().must_be("apart from k_cache unless v is k and v_scale is k_scale, got the same memory");
  if (!call.runs_kernels()) return;

  const CacheWrite write = cache_write(call);
  if (write.tokens > 0 && write.page_count > 0) append_kv(write, call.gpu());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(DECODEOPS_NAMESPACE, m) {
  const std::string common_options =
      "bool lse_base2=False, Tensor? q_indptr=None, SymInt max_q_len=1, Tensor? tree_mask=None, ";
  const std::string options =
      common_options +
      "Tensor? k_scale=None, Tensor? v_scale=None, Tensor? q_scale=None, int? window=None, " +
      "float? soft_cap=None, Tensor? sinks=None, Tensor? alibi_slopes=None, bool batch_invariant=False";
  const std::string destinations = "Tensor(a!) out, Tensor(b!)? lse";

  define_with_out_form<flash_decode_op>(
      m,
      "flash_decode(Tensor q, Tensor k, Tensor v, Tensor? seq_lens=None, float? sm_scale=None, *, "
      "Tensor? seq_starts=None, " +
          options + ") -> (Tensor, Tensor)",
      destinations);
  define_with_out_form<gqa_paged_decode_op>(
      m,
      "gqa_paged_decode(Tensor q, Tensor k_cache, Tensor v_cache, Tensor? kv_indptr, Tensor kv_indices, "
      "float? sm_scale=None, *, Tensor? seq_lens=None, " +
          options + ") -> (Tensor, Tensor)",
      destinations);
  define_with_out_form<mla_paged_decode_op>(
      m,
      "mla_paged_decode(Tensor q, Tensor q_rope, Tensor latent_cache, Tensor rope_cache, Tensor? kv_indptr, "
      "Tensor kv_indices, float sm_scale, *, Tensor? seq_lens=None, " +
          common_options +
          "Tensor? q_scale=None, Tensor? kv_scale=None, bool batch_invariant=False) -> (Tensor, Tensor)",
      destinations);
  define<sparse_mla_decode_op>(
      m,
      "sparse_mla_decode(Tensor q, Tensor q_rope, Tensor cache, Tensor slots, float sm_scale, *, "
      "Tensor? counts=None, bool lse_base2=False, bool batch_invariant=False) -> (Tensor, Tensor)");
  define_with_out_form<merge_state_op>(
      m,
      "merge_state(Tensor v_a, Tensor s_a, Tensor v_b, Tensor s_b, *, bool lse_base2=False, "
      "bool lse_head_major=False) -> (Tensor, Tensor)",
      destinations)
      .allow_alias("out", "v_a")
      .allow_alias("out", "v_b")
      .allow_alias("lse", "s_a")
      .allow_alias("lse", "s_b");
  define<merge_states_op>(m, "merge_states(Tensor v, Tensor s, *, bool lse_base2=False) -> (Tensor, Tensor)");
  define<append_kv_op>(
      m,
      "append_kv(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor slots, *, "
      "Tensor? k_scale=None, Tensor? v_scale=None) -> ()")
      .allow_alias("k_cache", "v_cache");
}

}  // namespace decodeops::attention
