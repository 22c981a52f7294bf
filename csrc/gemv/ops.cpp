// Schemas of the products with one weight.
#include <string>

#include "binding/checks.h"
#include "binding/registry.h"
#include "gemv/args.h"
#include "gemv/cublas_product.h"

namespace decodeops::gemv {
namespace {

using namespace binding;

void run(Call& call, const Problem& problem, const Weights& weights) {
  const Gpu gpu = call.gpu();
  const Route route = choose_route(problem, weights, suits_cublas(call, problem, weights), gpu.device);
  route.kernel == Kernel::cublas ? multiply_by_cublas(call, problem, weights)
                                 : multiply(problem, weights, route, gpu);
}

// Of scales that may lack the dimension of a batch.
Rows<2> scale_rows(const Tensor& scales) {
  return {scales.data(), {broadcast_stride(scales, -3), scales.stride(-2)}, dtype_of(scales)};
}

void gemv_op(Call& call) {
  const Tensor& weight = call.tensor("weight");
  Tensor& x = call.tensor("x");

  Problem problem = problem_for(call, check_16_bit_weight(call));
  expect_type_of(x, weight);
  problem.m = check_x(x, problem.k, weight);
  if (prepare_product(call, problem)) run(call, problem, {});
}

void gemv_int4_op(Call& call) {
  const Tensor& weight = call.tensor("weight");
  Tensor& scales = call.tensor("scales");
  Tensor& zeros = call.tensor("zeros");
  Tensor& x = call.tensor("x");

  const WeightShape shape = check_int4_weight(call);
  Problem problem = problem_for(call, shape);
  expect_type(x, {Type::f16, Type::bf16, Type::f32, Type::i8});
  problem.m = check_x(x, problem.k, weight);
  check_x_scales(call, problem, false);
  if (!prepare_product(call, problem)) return;

  set_x_scales(call, problem);
  problem.prologue.x_perm = indices(call.tensor("x_perm"));
  align_constant(problem, scales, scales.element_bytes());
  align_constant(problem, zeros, 1);
  const Strided<const int8_t, 2> zero_rows = {static_cast<const int8_t*>(zeros.data()),
                                              {0, zeros ? zeros.stride(0) : 0}};
  run(call, problem, {WeightFormat::int4, {}, scale_rows(scales), zero_rows, shape.group_size});
}

// Returns whether there is one.
bool check_x_gate(Call& call, Problem& problem) {
  problem.prologue.gate = expect_activation(call, "x_gate");
  if (problem.prologue.gate == Activation::none) return false;
  expect_float(call.tensor("x"));
  if (call.tensor("norm_weight")) call.label("norm_weight").must_be("None with x_gate, got a tensor");
  return true;
}

void scaled_gemv_op(Call& call) {
  const Tensor& weight = call.tensor("weight");
  Tensor& x = call.tensor("x");

  Problem problem = problem_for(call, check_8_bit_weight(call));
  check_weight_scales(call, problem);
  expect_type(x, {Type::e4m3, Type::e5m2, Type::i8, Type::f16, Type::bf16, Type::f32});
  problem.m = check_x(x, check_x_gate(call, problem) ? 2 * problem.k : problem.k, weight);
  check_quantize_x(call, problem);
  check_x_scales(call, problem, true);
  const bool launches = prepare_product(call, problem);
  if (has_block_scales(call, problem)) check_stacked_blocks(call, problem);
  if (!launches) return;

  set_weight_scales(call, problem);
  set_x_scales(call, problem);
  run(call, problem, {WeightFormat::bytes, dtype_of(weight), {}, {}, 0});
}

// Returns M.
int check_fp4_activations(Call& call, const Tensor& weight, const Problem& problem) {
  const Tensor& x = call.tensor("x");
  const Tensor& x_scales = call.tensor("x_scales");
  expect_type(x, {Type::f16, Type::bf16, Type::f32, Type::u8, Type::e2m1x2});
  if (is_float(x.type())) {
    expect_none(x_scales, x);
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
  Tensor& weight_scales = call.tensor("weight_scales");
  Tensor& x_scales = call.tensor("x_scales");

  const WeightShape shape = check_fp4_weight(call);
  Problem problem = problem_for(call, shape);
  problem.m = check_fp4_activations(call, weight, problem);
  if (!prepare_product(call, problem)) return;

  if (x_scales) {
    const auto [batch_stride, row_stride] = activation_strides(x_scales, weight);
    problem.prologue.fp4_scales = {static_cast<const uint8_t*>(x_scales.data()),
                                   {batch_stride, row_stride, x_scales.stride(-1)}};
  }
  problem.epilogue.alpha = float_rows(call.tensor("alpha"));
  align_constant(problem, weight_scales, fp4_scale_alignment(shape.group_size));
  run(call, problem, {WeightFormat::fp4, {}, scale_rows(weight_scales), {}, shape.group_size});
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(DECODEOPS_NAMESPACE, m) {
  const std::string options =
      std::string("bool constant_weights=False, bool batch_invariant=False, ") + kFusionSchema;
  define<gemv_op>(
      m, "gemv(Tensor weight, Tensor x, Tensor? bias=None, *, ScalarType? out_dtype=None, " + options);
  define<gemv_int4_op>(m,
                       "gemv_int4(Tensor weight, Tensor scales, Tensor x, Tensor? zeros=None, "
                       "Tensor? bias=None, *, int? group_size=None, Tensor? x_perm=None, "
                       "Tensor? x_scales=None, ScalarType? out_dtype=None, " +
                           options);
  define<scaled_gemv_op>(
      m,
      "scaled_gemv(Tensor weight, Tensor weight_scales, Tensor x, Tensor? x_scales=None, "
      "Tensor? bias=None, *, ScalarType? out_dtype=None, str? quantize_x=None, str? x_gate=None, " +
          options);
  define<fp4_gemv_op>(m,
                      "fp4_gemv(Tensor weight, Tensor weight_scales, Tensor x, Tensor? x_scales=None, "
                      "Tensor? alpha=None, Tensor? bias=None, ScalarType? out_dtype=None, *, " +
                          options);
}

}  // namespace decodeops::gemv
