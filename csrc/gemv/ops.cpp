// Schemas of the products with one weight, and the choice between the kernels and cuBLAS.
#include <string>

#include "binding/checks.h"
#include "binding/registry.h"
#include "binding/to_views.h"
#include "binding/weights.h"
#include "gemv/byte_args.h"
#include "gemv/kernels.h"
#include "gemv/many_rows.h"
#include "gemv/product_args.h"
#include "gemv/quantized_args.h"

namespace decodeops::gemv {
namespace {

using namespace binding;

// Takes the norm, if there is one, out of the problem and into a launch of its own.
void normalize_first(Call& call, Problem& problem) {
  if (!problem.norm_weight.data) return;
  set_x(problem, call.tensor("x") = normalized_x(call), call.tensor("weight"));
  problem.norm_weight = {};
}

void run_cublas(Call& call, Problem& problem, const Tensor& weight) {
  normalize_first(call, problem);
  dequantize_x(call, problem);
  multiply_by_cublas(call, problem, weight);
}

template <class Launcher, class... Scales>
void run_kernels(Call& call, Problem& problem, Launcher launcher, const Scales&... scales) {
  if (launcher(problem, scales..., call.gpu())) return;
  normalize_first(call, problem);
  launcher(problem, scales..., call.gpu());
}

void gemv_op(Call& call) {
  const Tensor& weight = call.tensor("weight");
  Tensor& x = call.tensor("x");

  Problem problem = problem_for(call, check_16_bit_weight(call));
  expect_type_of(x, weight);
  problem.m = check_x(x, problem.k, weight);
  const Tensor* out = prepare_product(call, problem);
  if (!out) return;

  if (suits_16_bit_gemm(call, problem, kMost16BitRows)) return run_cublas(call, problem, weight);
  run_kernels(call, problem, gemv);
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
  const Tensor* out = prepare_product(call, problem);
  if (!out) return;

  set_x_scales(call, problem);
  problem.x_perm = indices(call.tensor("x_perm"));
  // Weights are known to be within fp16's range only if their scales are fp16 themselves.
  if ((x.type() != Type::f16 || scales.type() == Type::f16) &&
      suits_16_bit_gemm(call, problem, kMost4BitRows)) {
    return run_cublas(call, problem, dequantized_int4(call, problem));
  }
  align_constant(problem, scales, scales.element_bytes());
  align_constant(problem, zeros, 1);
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
  const Tensor* out = prepare_product(call, problem);
  if (!out) return;

  set_weight_scales(call, problem);
  set_x_scales(call, problem);
  if (suits_torch_in_8_bits(call, problem)) return multiply_bytes_by_torch(call, problem);
  if (out->type() == Type::bf16 && suits_16_bit_gemm(call, problem, kMostWidened8BitRows)) {
    return run_cublas(call, problem, dequantized_bytes(call, problem));
  }
  run_kernels(call, problem, scaled_gemv, dtype_of(weight));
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
  Tensor& x = call.tensor("x");
  Tensor& x_scales = call.tensor("x_scales");

  Problem problem = problem_for(call, check_fp4_weight(call));
  problem.m = check_fp4_activations(call, weight, problem);
  const Tensor* out = prepare_product(call, problem);
  if (!out) return;

  if (x.type() == Type::bf16 && suits_16_bit_gemm(call, problem, kMost4BitRows)) {
    return run_cublas(call, problem, dequantized_fp4(call, problem));
  }
  if (x_scales) {
    const auto [batch_stride, row_stride] = activation_strides(x_scales, weight);
    problem.x_scales = {static_cast<const uint8_t*>(x_scales.data()),
                        {batch_stride, row_stride, x_scales.stride(-1)}};
  }
  problem.alpha = per_row(call.tensor("alpha"));
  align_constant(problem, weight_scales, kFp4ScaleAlignment);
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
