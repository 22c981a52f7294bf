// Schemas and checks of the rope family.
#include "binding/caches.h"
#include "binding/checks.h"
#include "binding/in_place.h"
#include "binding/registry.h"
#include "binding/to_views.h"
#include "rope/kernels.h"

namespace decodeops::rope {
namespace {

using namespace binding;

// Checks q, cos_sin and positions.
void check_rotation(Call& call) {
  const Tensor& q = call.tensor("q");
  const Tensor& cos_sin = call.tensor("cos_sin");
  const Tensor& positions = call.tensor("positions");

  const int head_size = check_token_rows(q);
  expect_count(q, "tokens", q.size(0), 0, kMaxInt);
  expect_float(cos_sin);
  expect_rank(cos_sin, 2, "[max_positions, R]");
  expect_count(cos_sin, "positions", cos_sin.size(0), 0, kMaxInt);
  const int64_t width = cos_sin.size(1);
  if (width == 0 || width % 2 != 0 || width > head_size) {
    cos_sin.label().must_be("of shape [max_positions, R] with R even, from 2 to the head size of ", head_size,
                            ", got ", cos_sin.shape());
  }
  expect_indices(positions);
  expect_shape(positions, {q.size(0)}, "[tokens]");
}

void check_keys(const Tensor& k, const Tensor& q) {
  check_token_rows(k);
  expect_type_of(k, q);
  expect_shape(k, {q.size(0), k.size(1), q.size(2)}, "[tokens, kv_heads, head_size]");
}

Rotation rotation(Call& call) {
  Tensor& cos_sin = call.tensor("cos_sin");
  const int width = static_cast<int>(cos_sin.size(1));
  align_rows(cos_sin, width % kVectorWidth == 0 ? kVectorBytes : 1);
  return {rows<1>(cos_sin), indices(call.tensor("positions")), static_cast<int>(cos_sin.size(0)), width,
          call.flag("interleaved")};
}

Heads heads(Tensor& tensor) {
  if (!tensor) return {};
  return {aligned_rows<2>(tensor, kVectorBytes), static_cast<int>(tensor.size(1))};
}

void rope_op(Call& call) {
  const Tensor& q = call.tensor("q");
  const Tensor& k = call.tensor("k");
  check_rotation(call);
  if (k) check_keys(k, q);
  if (!call.runs_kernels()) return;

  if (q.size(0) == 0) return;
  Tensor working_q = working_view(q), working_k = working_view(k);
  rope({heads(working_q), heads(working_k), rotation(call), q.size(0)}, call.gpu());
  write_back(q, working_q);
  write_back(k, working_k);
}

void rope_append_kv_op(Call& call) {
  const Tensor& q = call.tensor("q");
  Tensor& q_norm = call.tensor("q_norm");
  Tensor& k_norm = call.tensor("k_norm");
  check_rotation(call);
  check_keys(call.tensor("k"), q);
  check_cache_write(call);
  for (const Tensor* weight : {&q_norm, &k_norm}) {
    expect_float(*weight);
    expect_shape(*weight, {q.size(2)}, "[head_size]");
  }
  const float eps = expect_non_negative(call, "norm_eps");
  if (!call.runs_kernels()) return;

  if (q.size(0) == 0) return;
  Tensor working_q = working_view(q);
  rope_append_kv({heads(working_q), rotation(call), cache_write(call), aligned_floats(q_norm),
                  aligned_floats(k_norm), eps},
                 call.gpu());
  write_back(q, working_q);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(DECODEOPS_NAMESPACE, m) {
  define<rope_op>(
      m,
      "rope(Tensor(a!) q, Tensor(b!)? k, Tensor cos_sin, Tensor positions, *, bool interleaved=False) -> ()");
  define<rope_append_kv_op>(
      m,
      "rope_append_kv(Tensor(a!) q, Tensor(b!) k_cache, Tensor(c!) v_cache, Tensor k, Tensor v, "
      "Tensor cos_sin, Tensor positions, Tensor slots, *, bool interleaved=False, Tensor? q_norm=None, "
      "Tensor? k_norm=None, float norm_eps=1e-6, Tensor? k_scale=None, Tensor? v_scale=None) -> ()");
}

}  // namespace decodeops::rope
