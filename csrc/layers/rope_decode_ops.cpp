// Schema and checks of rope_paged_decode.
#include "attention/ops.h"
#include "binding/in_place.h"
#include "binding/registry.h"
#include "binding/rotary.h"
#include "layers/rope_decode.h"

namespace decodeops::layers {
namespace {

using namespace binding;

void rope_paged_decode_op(Call& call) {
  const Tensor &out = call.tensor("out"), &k_cache = call.tensor("k_cache"),
               &cos_sin = call.tensor("cos_sin");
  Tensor &q = call.tensor("q"), &q_norm = call.tensor("q_norm"), &k_norm = call.tensor("k_norm");
  attention::DecodeParams params;
  expect_type(q, {Type::f16, Type::bf16});
  check_token_rows(q);
  params.head_size = check_head_size(q, kMaxRopeDecodeHeadSize);
  params.requests = params.tokens = expect_count(q, "requests", q.size(0), 0, attention::kMaxRequests);
  params.q_heads = static_cast<int>(q.size(1));
  expect_count(q, "heads over all its tokens", int64_t{params.tokens} * params.q_heads, 0, kMaxInt);
  expect_type_of(out, q), expect_shape_of(out, q);
  expect_type_of(call.tensor("k"), q), expect_type(k_cache, {q.type(), Type::e4m3});
  check_cache_write(call);
  params.kv_heads = static_cast<int>(k_cache.size(2));
  expect_shape(call.tensor("k"), {q.size(0), params.kv_heads, q.size(2)}, "[requests, kv_heads, head_size]");
  check_head_groups(q, k_cache, params.kv_heads);
  check_angles(call, params.tokens, params.head_size);
  if (cos_sin.size(1) % rope::kVectorWidth != 0)
    cos_sin.label().must_be("of a width that is a multiple of ", rope::kVectorWidth, ", got ",
                            cos_sin.shape());
  for (const Tensor* weight : {&q_norm, &k_norm})
    expect_float(*weight), expect_shape(*weight, {params.head_size}, "[head_size]");
  attention::check_page_table(call, k_cache, params, "cache_lens");
  params.table.lengths = attention::check_indices(call, "cache_lens", {params.requests}, "[requests]");
  params.window = attention::expect_window(call) - 1;
  params.sm_scale = expect_sm_scale(call, params.head_size);
  const float eps = expect_non_negative(call, "norm_eps");
  if (!call.runs_kernels()) return;

  if (params.tokens == 0) return;
  const CacheWrite write = cache_write(call);
  Tensor working_out = working_view(out);
  params.q = aligned_rows<2>(q, kVectorBytes), params.out = aligned_rows<2>(working_out, kVectorBytes);
  params.k = write.k_cache, params.k_scale = write.k_scale;
  params.v = write.v_cache, params.v_scale = write.v_scale;
  const auto angles = rotation<rope::Rotation>(call, rope::kVectorWidth, call.flag("interleaved"));
  rope_paged_decode(params, {{}, angles, write, aligned_floats(q_norm), aligned_floats(k_norm), eps},
                    call.gpu());
  write_back(out, working_out);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(DECODEOPS_NAMESPACE, m) {
  define<rope_paged_decode_op>(
      m,
      "rope_paged_decode(Tensor(a!) out, Tensor(b!) k_cache, Tensor(c!) v_cache, Tensor q, Tensor k, "
      "Tensor v, Tensor cos_sin, Tensor positions, Tensor slots, Tensor? kv_indptr, Tensor kv_indices, "
      "Tensor cache_lens, float? sm_scale=None, *, int? window=None, bool interleaved=False, "
      "Tensor? q_norm=None, Tensor? k_norm=None, float norm_eps=1e-6, Tensor? k_scale=None, "
      "Tensor? v_scale=None) -> ()");
}

}  // namespace decodeops::layers
