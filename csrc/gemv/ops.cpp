// Schemas, checks and allocation of the GEMV family.
#include <string>
#include <utility>
#include <vector>

#include "binding/checks.h"
#include "binding/registry.h"
#include "binding/to_views.h"
#include "binding/weights.h"
#include "gemv/byte_args.h"
#include "gemv/kernels.h"
#include "gemv/many_rows.h"

namespace decodeops::gemv {
namespace {

using namespace binding;

constexpr int kFp4ScaleAlignment = 4;

Problem problem_for(const Call& call, const WeightShape& shape) {
  Problem problem;
  problem.batches = shape.batches;
  problem.n = shape.n;
  problem.k = shape.k;
  problem.constant_weights = call.flag("constant_weights");
  problem.batch_invariant = call.flag("batch_invariant");
  return problem;
}

bool is_packed_fp4(const Tensor& x) { return x.type() == Type::u8 || x.type() == Type::e2m1x2; }
bool is_8_bit(const Tensor& x) { return x.element_bytes() == 1 && !is_packed_fp4(x); }

// Returns M.
int check_x(const Tensor& x, int columns, const Tensor& weight) {
  if (weight.rank() == 3) {
    if (x.rank() != 3 || x.size(0) != weight.size(0) || x.size(2) != columns) {
      x.label().must_be("of shape [", weight.size(0), ", M, ", columns, "], got ", x.shape());
    }
    return expect_count(x, "rows per matrix", x.size(1), 0, kMaxInt);
  }
  if (x.rank() == 0 || x.size(-1) != columns) {
    x.label().must_be("of shape [..., ", columns, "], got ", x.shape());
  }
  return expect_count(x, "rows", x.shape().without_last().product(), 0, kMaxInt);
}

void check_bias(const Tensor& bias, const Tensor& weight, const Problem& problem) {
  expect_float(bias);
  if (weight.rank() == 3 && bias.rank() == 2) {
    expect_shape(bias, {problem.batches, problem.n}, "[L, N]");
  } else {
    expect_shape(bias, {problem.n}, "[N]");
  }
}

// Returns the shape of the result.
std::vector<int64_t> check_fusions(Call& call, Problem& problem, Type out_type) {
  const Tensor &x = call.tensor("x"), &residual = call.tensor("residual"),
               &norm_weight = call.tensor("norm_weight");
  problem.gated = call.flag("gated");
  problem.norm_eps = expect_non_negative(call, "norm_eps");
  if (call.tensor("weight").rank() == 3 || is_packed_fp4(x)) {
    const char* when = is_packed_fp4(x) ? "when x is packed FP4" : "with a batch of weights";
    if (problem.gated) call.label("gated").must_be("False ", when, ", got True");
    for (const Tensor* tensor : {&residual, &norm_weight}) {
      if (*tensor) tensor->label().must_be("None ", when, ", got a tensor");
    }
  }
  if (norm_weight && is_8_bit(x)) norm_weight.label().must_be("None when x is ", x.type(), ", got a tensor");
  if (problem.gated && problem.n % 2 != 0) {
    call.label("weight").must_be("of an even number of rows when gated, got ", problem.n);
  }
  expect_float(norm_weight);
  expect_shape(norm_weight, {problem.k}, "[K]");
  const std::vector<int64_t> shape = x.shape().with_last(problem.gated ? problem.n / 2 : problem.n);
  expect_type(residual, {out_type});
  expect_shape(residual, shape, problem.gated ? "[..., N / 2]" : "[..., N]");
  return shape;
}

// The L and M strides of x or its scales. Under a single matrix, all leading dimensions make up M.
std::pair<int64_t, int64_t> activation_strides(Tensor& tensor, const Tensor& weight) {
  if (weight.rank() == 3) return {tensor.stride(0), tensor.stride(1)};
  return {0, flatten_rows(tensor)};
}

void set_x(Problem& problem, Tensor& x, const Tensor& weight) {
  align_rows(x, kVectorBytes);
  const auto [batch_stride, row_stride] = activation_strides(x, weight);
  problem.x = {x.data(), {batch_stride, row_stride}, dtype_of(x)};
}

// Fills in the operands that every GEMV has.
void set_operands(Call& call, Problem& problem, const Tensor& out) {
  const Tensor &weight = call.tensor("weight"), &bias = call.tensor("bias");
  problem.weight = row_starts(weight);
  set_x(problem, call.tensor("x"), weight);
  problem.bias = floats(bias);
  problem.bias_batch_stride = broadcast_stride(bias, -2);
  problem.out = {out.data(), {problem.m * out.size(-1), out.size(-1)}, dtype_of(out)};
  if (Tensor& norm_weight = call.tensor("norm_weight")) {
    align_rows(norm_weight, kVectorBytes);
    problem.norm_weight = floats(norm_weight);
  }
  if (Tensor& residual = call.tensor("residual")) {
    // A copy of part of a vector touches all of it, so rows that end within one need padding.
    if (residual.size(-1) * residual.element_bytes() % kVectorBytes != 0) residual = residual.aligned_copy();
    align_rows(residual, kVectorBytes);
    problem.residual_row_stride = flatten_rows(residual);
    problem.residual = floats(residual);
  }
}

// Takes the norm, if there is one, out of the problem and into a launch of its own.
void normalize_first(Call& call, Problem& problem) {
  if (!problem.norm_weight.data) return;
  set_x(problem, call.tensor("x") = normalized_x(call), call.tensor("weight"));
  problem.norm_weight = {};
}

void run_torch(Call& call, Problem& problem, const Tensor& weight, const Tensor& out) {
  normalize_first(call, problem);
  dequantize_x(call, problem);
  multiply_by_torch(call, problem, weight, out);
}

template <class Launcher, class... Scales>
void run_kernels(Call& call, Problem& problem, Launcher launcher, const Scales&... scales) {
  if (launcher(problem, scales..., call.gpu())) return;
  normalize_first(call, problem);
  launcher(problem, scales..., call.gpu());
}

// Copies scales or zeros if it must. The caller's promise does not cover a copy that is still being written.
void align_weight_part(Problem& problem, Tensor& part, int64_t bytes) {
  if (part && align_rows(part, static_cast<int>(bytes))) problem.constant_weights = false;
}

void gemv_op(Call& call) {
  const Tensor& weight = call.tensor("weight");
  const Tensor& bias = call.tensor("bias");
  Tensor& x = call.tensor("x");

  Problem problem = problem_for(call, check_16_bit_weight(call));
  expect_type_of(x, weight);
  problem.m = check_x(x, problem.k, weight);
  check_bias(bias, weight, problem);
  const Type out_type = expect_float_dtype(call, "out_dtype", x.type());
  const auto out_shape = check_fusions(call, problem, out_type);
  if (!call.runs_kernels()) return call.run_reference();

  const Tensor& out = call.output(0, out_shape, out_type);
  if (out.elements() == 0) return;
  set_operands(call, problem, out);
  if (suits_torch(call, problem, kMost16BitRows)) return run_torch(call, problem, weight, out);
  run_kernels(call, problem, gemv);
}

void gemv_int4_op(Call& call) {
  const Tensor& weight = call.tensor("weight");
  const Tensor& bias = call.tensor("bias");
  Tensor& scales = call.tensor("scales");
  Tensor& zeros = call.tensor("zeros");
  Tensor& x = call.tensor("x");

  const WeightShape shape = check_int4_weight(call);
  Problem problem = problem_for(call, shape);
  expect_type(x, {Type::f16, Type::bf16, Type::f32, Type::i8});
  problem.m = check_x(x, problem.k, weight);
  check_x_scales(call, problem, false);
  check_bias(bias, weight, problem);
  const Type out_type = expect_float_dtype(call, "out_dtype", is_8_bit(x) ? Type::bf16 : x.type());
  const auto out_shape = check_fusions(call, problem, out_type);
  if (!call.runs_kernels()) return call.run_reference();

  const Tensor& out = call.output(0, out_shape, out_type);
  if (out.elements() == 0) return;
  set_operands(call, problem, out);
  set_x_scales(call, problem);
  problem.x_perm = indices(call.tensor("x_perm"));
  // Weights are known to be within fp16's range only if their scales are fp16 themselves.
  if ((x.type() != Type::f16 || scales.type() == Type::f16) && suits_torch(call, problem, kMost4BitRows)) {
    return run_torch(call, problem, dequantized_int4(call), out);
  }
  align_weight_part(problem, scales, scales.element_bytes());
  align_weight_part(problem, zeros, 1);
  const Int4Scales views{strided<const void, 2>(scales), dtype_of(scales), strided<const int8_t, 2>(zeros),
                         shape.group_size};
  run_kernels(call, problem, gemv_int4, views);
}

void scaled_gemv_op(Call& call) {
  const Tensor& weight = call.tensor("weight");
  Tensor& x = call.tensor("x");

  Problem problem = problem_for(call, check_8_bit_weight(call));
  check_weight_scales(call, problem);
  expect_type(x, {Type::e4m3, Type::e5m2, Type::i8, Type::f16, Type::bf16, Type::f32});
  problem.m = check_x(x, problem.k, weight);
  check_x_scales(call, problem, true);
  check_bias(call.tensor("bias"), weight, problem);
  const Type out_type = expect_float_dtype(call, "out_dtype", is_8_bit(x) ? Type::bf16 : x.type());
  const auto out_shape = check_fusions(call, problem, out_type);
  if (!call.runs_kernels()) return call.run_reference();

  const Tensor& out = call.output(0, out_shape, out_type);
  if (out.elements() == 0) return;
  set_operands(call, problem, out);
  set_weight_scales(call, problem);
  set_x_scales(call, problem);
  if (suits_torch_in_8_bits(call, problem)) return multiply_bytes_by_torch(call, problem);
  if (out_type == Type::bf16 && suits_torch(call, problem, kMostWidened8BitRows)) {
    return run_torch(call, problem, dequantized_bytes(call, problem), out);
  }
  run_kernels(call, problem, scaled_gemv, dtype_of(weight));
}

// Returns M.
int check_fp4_activations(Call& call, const Tensor& weight, const Problem& problem) {
  const Tensor& x = call.tensor("x");
  const Tensor& x_scales = call.tensor("x_scales");
  expect_type(x, {Type::f16, Type::bf16, Type::f32, Type::u8, Type::e2m1x2});
  if (is_float(x.type())) {
    if (x_scales) x_scales.label().must_be("None when x is ", x.type(), ", got a tensor");
    return check_x(x, problem.k, weight);
  }
  const int m = check_x(x, problem.k / kFp4PerByte, weight);
  if (!x_scales) call.label("x_scales").must_be("given when x is packed FP4, got None");
  expect_type(x_scales, {Type::e4m3});
  expect_shape(x_scales, x.shape().with_last(problem.k / kFp4PerScale), "[..., K / 16]");
  return m;
}

void fp4_gemv_op(Call& call) {
  const Tensor& weight = call.tensor("weight");
  const Tensor& bias = call.tensor("bias");
  Tensor& weight_scales = call.tensor("weight_scales");
  Tensor& x = call.tensor("x");
  Tensor& x_scales = call.tensor("x_scales");

  Problem problem = problem_for(call, check_fp4_weight(call));
  problem.m = check_fp4_activations(call, weight, problem);
  check_bias(bias, weight, problem);
  const Type out_type = expect_float_dtype(call, "out_dtype", x_scales ? Type::f16 : x.type());
  const auto out_shape = check_fusions(call, problem, out_type);
  if (!call.runs_kernels()) return call.run_reference();

  const Tensor& out = call.output(0, out_shape, out_type);
  if (out.elements() == 0) return;
  set_operands(call, problem, out);
  if (x.type() == Type::bf16 && suits_torch(call, problem, kMost4BitRows)) {
    return run_torch(call, problem, dequantized_fp4(call), out);
  }
  if (x_scales) {
    const auto [batch_stride, row_stride] = activation_strides(x_scales, weight);
    problem.x_scales = {static_cast<const uint8_t*>(x_scales.data()),
                        {batch_stride, row_stride, x_scales.stride(-1)}};
  }
  problem.alpha = per_row(call.tensor("alpha"));
  align_weight_part(problem, weight_scales, kFp4ScaleAlignment);
  run_kernels(call, problem, fp4_gemv, Fp4Scales{row_starts(weight_scales)});
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(DECODEOPS_NAMESPACE, m) {
  const std::string options =
      "bool constant_weights=False, bool batch_invariant=False, Tensor? norm_weight=None, "
      "float norm_eps=1e-6, bool gated=False, Tensor? residual=None) -> Tensor";
  define<gemv_op>(
      m, "gemv(Tensor weight, Tensor x, Tensor? bias=None, *, ScalarType? out_dtype=None, " + options);
  define<gemv_int4_op>(m,
                       "gemv_int4(Tensor weight, Tensor scales, Tensor x, Tensor? zeros=None, "
                       "Tensor? bias=None, *, int? group_size=None, Tensor? x_perm=None, "
                       "Tensor? x_scales=None, ScalarType? out_dtype=None, " +
                           options);
  define<scaled_gemv_op>(m,
                         "scaled_gemv(Tensor weight, Tensor weight_scales, Tensor x, Tensor? x_scales=None, "
                         "Tensor? bias=None, *, ScalarType? out_dtype=None, " +
                             options);
  define<fp4_gemv_op>(m,
                      "fp4_gemv(Tensor weight, Tensor weight_scales, Tensor x, Tensor? x_scales=None, "
                      "Tensor? alpha=None, Tensor? bias=None, ScalarType? out_dtype=None, *, " +
                          options);
}

}  // namespace decodeops::gemv
