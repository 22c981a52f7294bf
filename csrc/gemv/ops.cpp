// Schemas, checks and allocation of the GEMV family.
#include <utility>

#include "binding/checks.h"
#include "binding/registry.h"
#include "binding/to_views.h"
#include "binding/weights.h"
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

// The L and M strides of x or its scales. Under a single matrix, all leading dimensions make up M.
std::pair<int64_t, int64_t> activation_strides(Tensor& tensor, const Tensor& weight) {
  if (weight.rank() == 3) return {tensor.stride(0), tensor.stride(1)};
  return {0, flatten_rows(tensor)};
}

// Fills in the operands that every GEMV has.
void set_operands(Problem& problem, const Tensor& weight, Tensor& x, const Tensor& bias, const Tensor& out) {
  problem.weight = row_starts(weight);
  align_rows(x, kVectorBytes);
  const auto [batch_stride, row_stride] = activation_strides(x, weight);
  problem.x = {x.data(), {batch_stride, row_stride}, dtype_of(x)};
  problem.bias = floats(bias);
  problem.bias_batch_stride = broadcast_stride(bias, -2);
  problem.out = {out.data(), {int64_t{problem.m} * problem.n, problem.n}, dtype_of(out)};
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
  if (!call.runs_kernels()) return call.run_reference();

  const Tensor& out = call.output(0, x.shape().with_last(problem.n), out_type);
  if (out.elements() == 0) return;
  set_operands(problem, weight, x, bias, out);
  if (suits_torch(call, problem, kMost16BitRows)) return multiply_by_torch(call, problem, weight, out);
  gemv(problem, call.gpu());
}

void gemv_int4_op(Call& call) {
  const Tensor& weight = call.tensor("weight");
  const Tensor& bias = call.tensor("bias");
  Tensor& scales = call.tensor("scales");
  Tensor& zeros = call.tensor("zeros");
  Tensor& x = call.tensor("x");

  const WeightShape shape = check_int4_weight(call);
  Problem problem = problem_for(call, shape);
  expect_float(x);
  problem.m = check_x(x, problem.k, weight);
  check_bias(bias, weight, problem);
  if (!call.runs_kernels()) return call.run_reference();

  const Tensor& out = call.output(0, x.shape().with_last(problem.n), x.type());
  if (out.elements() == 0) return;
  set_operands(problem, weight, x, bias, out);
  problem.x_perm = indices(call.tensor("x_perm"));
  // Weights are known to be within fp16's range only if their scales are fp16 themselves.
  if ((x.type() == Type::bf16 || scales.type() == Type::f16) && suits_torch(call, problem, kMost4BitRows)) {
    return multiply_by_torch(call, problem, dequantized_int4(call), out);
  }
  align_weight_part(problem, scales, scales.element_bytes());
  align_weight_part(problem, zeros, 1);
  const Int4Scales views{strided<const void, 2>(scales), dtype_of(scales), strided<const int8_t, 2>(zeros),
                         shape.group_size};
  gemv_int4(problem, views, call.gpu());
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
  if (!call.runs_kernels()) return call.run_reference();

  const Tensor& out = call.output(0, x.shape().with_last(problem.n), out_type);
  if (out.elements() == 0) return;
  set_operands(problem, weight, x, bias, out);
  if (x.type() == Type::bf16 && suits_torch(call, problem, kMost4BitRows)) {
    return multiply_by_torch(call, problem, dequantized_fp4(call), out);
  }
  if (x_scales) {
    const auto [batch_stride, row_stride] = activation_strides(x_scales, weight);
    problem.x_scales = {static_cast<const uint8_t*>(x_scales.data()),
                        {batch_stride, row_stride, x_scales.stride(-1)}};
  }
  problem.alpha = per_row(call.tensor("alpha"));
  align_weight_part(problem, weight_scales, kFp4ScaleAlignment);
  fp4_gemv(problem, Fp4Scales{row_starts(weight_scales)}, call.gpu());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(DECODEOPS_NAMESPACE, m) {
  define<gemv_op>(m,
                  "gemv(Tensor weight, Tensor x, Tensor? bias=None, *, ScalarType? out_dtype=None, "
                  "bool constant_weights=False, bool batch_invariant=False) -> Tensor");
  define<gemv_int4_op>(m,
                       "gemv_int4(Tensor weight, Tensor scales, Tensor x, Tensor? zeros=None, "
                       "Tensor? bias=None, *, int? group_size=None, Tensor? x_perm=None, "
                       "bool constant_weights=False, bool batch_invariant=False) -> Tensor");
  define<fp4_gemv_op>(m,
                      "fp4_gemv(Tensor weight, Tensor weight_scales, Tensor x, Tensor? x_scales=None, "
                      "Tensor? alpha=None, Tensor? bias=None, ScalarType? out_dtype=None, *, "
                      "bool constant_weights=False, bool batch_invariant=False) -> Tensor");
}

}  // namespace decodeops::gemv
