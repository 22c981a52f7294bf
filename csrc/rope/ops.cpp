// Schemas and checks of the rope family.
#include "binding/caches.h"
#include "binding/checks.h"
#include "binding/in_place.h"
#include "binding/registry.h"
#include "binding/rotary.h"
#include "binding/to_views.h"
#include "rope/kernels.h"

namespace decodeops::rope {
namespace {

using namespace binding;

// Checks q, cos_sin and positions.
void check_rotation(Call& call) {
  const Tensor& q = call.tensor("q");
  const int head_size = check_token_rows(q);
  expect_count(q, "tokens", q.size(0), 0, kMaxInt);
  check_angles(call, q.size(0), head_size);
}

void check_keys(const Tensor& k, const Tensor& q) {
  check_token_rows(k);
  expect_type_of(k, q);
  expect_shape(k, {q.size(0), k.size(1), q.size(2)}, "[tokens, kv_heads, head_size]");
}

Rotation rotation(Call& call) {
  return binding::rotation<Rotation>(call, kVectorWidth, call.flag("interleaved"));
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
