// Checks and allocation of merge_state and merge_states.
#include <array>
#include <utility>

#include "attention/kernels.h"
#include "attention/ops.h"
#include "binding/checks.h"
#include "binding/to_views.h"

namespace decodeops::attention {
namespace {

using namespace binding;

// Reads the sizes off values of [tokens, ..., heads, head_size].
MergeParams check_sizes(const Call& call, const Tensor& v) {
  MergeParams params;
  params.tokens = v.size(0);
  params.heads = expect_count(v, "heads", v.size(-2), 0, kMaxHeads);
  expect_count(v, "heads over all its tokens", v.size(0) * params.heads, 0, kMaxInt);
  params.head_size = expect_count(v, "elements per head", v.size(-1), 1, kMaxLength);
  params.lse_base2 = call.flag("lse_base2");
  return params;
}

State state_of(const Tensor& v, const Tensor& s, bool head_major) {
  State state{rows<2>(v), strided<float, 2>(s)};
  if (head_major) std::swap(state.s.stride[0], state.s.stride[1]);
  return state;
}

}  // namespace

void merge_state_op(Call& call) {
  Tensor& v_a = call.tensor("v_a");
  Tensor& v_b = call.tensor("v_b");
  const Tensor& s_a = call.tensor("s_a");
  const Tensor& s_b = call.tensor("s_b");
  const bool head_major = call.flag("lse_head_major");

  expect_float(v_a);
  expect_rank(v_a, 3, "[tokens, heads, head_size]");
  MergeParams params = check_sizes(call, v_a);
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
  const Tensor& lse = call.output(kLse, lse_shape, Type::f32);
  if (out.elements() == 0) return;
  align_rows(v_a, 1);
  align_rows(v_b, 1);
  params.first = state_of(v_a, s_a, head_major);
  params.second = state_of(v_b, s_b, head_major);
  params.out = state_of(out, lse, head_major);
  merge_states(params, call.gpu());
}

void merge_states_op(Call& call) {
  Tensor& v = call.tensor("v");
  const Tensor& s = call.tensor("s");

  expect_float(v);
  expect_rank(v, 4, "[tokens, parts, heads, head_size]");
  MergeParams params = check_sizes(call, v);
  params.parts = expect_count(v, "parts", v.size(1), 0, kMaxLength);
  expect_type(s, {Type::f32});
  expect_shape(s, v.shape().without_last(), "[tokens, parts, heads]");
  if (!call.runs_kernels()) return;

  const Tensor& out = call.output(kOut, {params.tokens, params.heads, params.head_size}, v.type());
  const Tensor& lse = call.output(kLse, {params.tokens, params.heads}, Type::f32);
  if (out.elements() == 0) return;
  align_rows(v, 1);
  params.first.v = {v.data(), {v.stride(0), v.stride(2)}, dtype_of(v)};
  params.first.s = {static_cast<float*>(s.data()), {s.stride(0), s.stride(2)}};
  params.v_part_stride = v.stride(1);
  params.s_part_stride = s.stride(1);
  params.out = state_of(out, lse, /*head_major=*/false);
  merge_states(params, call.gpu());
}

}  // namespace decodeops::attention
