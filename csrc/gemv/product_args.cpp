#include "gemv/product_args.h"

#include <vector>

#include "binding/checks.h"
#include "binding/to_views.h"
#include "gemv/quantized_args.h"

namespace decodeops::gemv {
namespace {

using namespace binding;

Type default_out_type(const Tensor& x) {
  return is_float(x.type()) ? x.type() : is_packed_fp4(x) ? Type::f16 : Type::bf16;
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
  if (!is_float(x.type())) expect_none(norm_weight, x);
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

}  // namespace

Problem problem_for(const Call& call, const WeightShape& shape) {
  Problem problem;
  problem.batches = shape.batches;
  problem.n = shape.n;
  problem.k = shape.k;
  problem.constant_weights = call.flag("constant_weights");
  problem.batch_invariant = call.flag("batch_invariant");
  return problem;
}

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

std::pair<int64_t, int64_t> activation_strides(Tensor& tensor, const Tensor& weight) {
  if (weight.rank() == 3) return {tensor.stride(0), tensor.stride(1)};
  return {0, flatten_rows(tensor)};
}

void set_x(Problem& problem, Tensor& x, const Tensor& weight) {
  align_rows(x, kVectorBytes);
  const auto [batch_stride, row_stride] = activation_strides(x, weight);
  problem.x = {x.data(), {batch_stride, row_stride}, dtype_of(x)};
}

bool prepare_product(Call& call, Problem& problem) {
  check_bias(call.tensor("bias"), call.tensor("weight"), problem);
  const Type out_type = expect_float_dtype(call, "out_dtype", default_out_type(call.tensor("x")));
  const auto out_shape = check_fusions(call, problem, out_type);
  if (!call.runs_kernels()) return false;
  const Tensor& out = call.output(0, out_shape, out_type);
  if (out.elements() == 0) return false;
  set_operands(call, problem, out);
  return true;
}

}  // namespace decodeops::gemv
