// Checks and views of what gemv, gemv_int4, scaled_gemv and fp4_gemv share.
#include <vector>

#include "binding/checks.h"
#include "gemv/args.h"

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

void refuse_fusions(Call& call, const char* when) {
  if (call.flag("gated")) call.label("gated").must_be("False ", when, ", got True");
  for (const char* name : {"residual", "norm_weight"}) {
    if (call.tensor(name)) call.label(name).must_be("None ", when, ", got a tensor");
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
  Tensor& x = call.tensor("x");
  const Tensor &weight = call.tensor("weight"), &residual = call.tensor("residual");
  check_bias(call.tensor("bias"), weight, problem);
  const Type out_type = expect_float_dtype(call, "out_dtype", default_out_type(x));
  if (is_packed_fp4(x)) refuse_fusions(call, "when x is packed FP4");
  if (weight.rank() == 3) refuse_fusions(call, "with a batch of weights");
  const int outputs = check_fusions(call, problem, false);
  const std::vector<int64_t> shape = x.shape().with_last(outputs);
  expect_type(residual, {out_type});
  expect_shape(residual, shape, problem.epilogue.gated ? "[..., N / 2]" : "[..., N]");
  if (!call.runs_kernels()) return false;

  const Tensor& out = call.output(0, shape, out_type);
  if (out.elements() == 0) return false;
  problem.weight = row_starts(weight);
  problem.epilogue.out = {out.data(), {int64_t{problem.m} * outputs, outputs}, dtype_of(out)};
  set_x(problem, x, weight);
  set_fusions(call, problem);
  return true;
}

}  // namespace decodeops::gemv
