// Schemas, checks and allocation of the GEMV family.
#include <algorithm>
#include <vector>

#include "binding/checks.h"
#include "binding/registry.h"
#include "binding/to_views.h"
#include "gemv/kernels.h"

namespace decodeops::gemv {
namespace {

using namespace binding;

constexpr int kColumnStep = 32;  // 16 bytes of 4-bit weights
constexpr int kInt4PerWord = 8;
constexpr int kFp4PerByte = 2;
constexpr int kFp4PerScale = 16;
constexpr int kFp4ScaleAlignment = 4;
constexpr int kMaxBatches = 65535;  // A grid's outer dimensions

std::vector<int64_t> shape_with_last(const Tensor& tensor, int64_t size) {
  std::vector<int64_t> shape = tensor.shape().vec();
  shape.back() = size;
  return shape;
}

// Reads L, N and K off a weight of [N, K / per_element] or [L, N, K / per_element].
Problem check_weight(const Tensor& weight, int per_element) {
  Problem problem;
  if (weight.rank() == 3) problem.batches = expect_count(weight, "matrices", weight.size(0), 0, kMaxBatches);
  problem.n = expect_count(weight, "rows", weight.size(-2), 0, kMaxFeatures);
  const int64_t elements = weight.size(-1);
  if (elements == 0 || elements > kMaxFeatures / per_element || elements * per_element % kColumnStep != 0) {
    weight.label().must_be("of shape [N, K / ", per_element, "] with K a positive multiple of ", kColumnStep,
                           " up to ", kMaxFeatures, ", got ", weight.shape());
  }
  problem.k = static_cast<int>(elements) * per_element;
  expect_aligned_rows(weight, kVectorBytes);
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

// Returns the group size.
int check_groups(const Call& call, const Tensor& scales, const Problem& problem) {
  if (const std::optional<int64_t> given = call.integer("group_size")) {
    if (*given < 1 || *given % kColumnStep != 0) {
      call.label("group_size").must_be("a positive multiple of ", kColumnStep, ", got ", *given);
    }
    const int size = static_cast<int>(std::min<int64_t>(*given, problem.k));
    expect_shape(scales, {problem.n, (problem.k + size - 1) / size}, "[N, ceil(K / group_size)]");
    return size;
  }
  expect_rank(scales, 2, "[N, groups]");
  const int64_t groups = scales.size(1);
  expect_shape(scales, {problem.n, groups}, "[N, groups]");
  if (groups == 0 || problem.k / kColumnStep % groups != 0) {
    scales.label().must_be("of shape [N, K / G] with G a multiple of ", kColumnStep,
                           " that divides K = ", problem.k, ", unless group_size is given, got ",
                           scales.shape());
  }
  return static_cast<int>(problem.k / groups);
}

void check_alpha(const Tensor& alpha, const Problem& problem) {
  expect_type(alpha, {Type::f32});
  const auto fits = [&](int dim, int size) {
    return alpha.rank() < -dim || alpha.size(dim) == 1 || alpha.size(dim) == size;
  };
  if (alpha.rank() > 2 || !fits(-1, problem.n) || !fits(-2, problem.batches)) {
    alpha.label().must_be("broadcastable to [L, N] = ", Dims{problem.batches, problem.n}, ", got ",
                          alpha.shape());
  }
}

// The stride of a dimension counted from the end, or 0 to broadcast over one that the tensor lacks.
int64_t broadcast_stride(const Tensor& tensor, int dim) {
  return tensor.rank() < -dim ? 0 : tensor.stride(dim);
}

// For a weight, or the scales of an FP4 one.
Strided<const uint8_t, 2> row_starts(const Tensor& tensor) {
  const int64_t bytes = tensor.element_bytes();
  return {static_cast<const uint8_t*>(tensor.data()),
          {broadcast_stride(tensor, -3) * bytes, tensor.stride(-2) * bytes}};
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

void gemv_int4_op(Call& call) {
  const Tensor& weight = call.tensor("weight");
  Tensor& scales = call.tensor("scales");
  Tensor& zeros = call.tensor("zeros");
  const Tensor& bias = call.tensor("bias");
  Tensor& x = call.tensor("x");
  Tensor& x_perm = call.tensor("x_perm");

  expect_type(weight, {Type::i32});
  expect_rank(weight, 2, "[N, K / 8]");
  Problem problem = check_weight(weight, kInt4PerWord);
  expect_float(scales);
  const int group_size = check_groups(call, scales, problem);
  expect_float(x);
  problem.m = check_x(x, problem.k, weight);
  expect_type(zeros, {Type::i8});
  expect_shape(zeros, scales.shape(), "[N, groups]");
  expect_float(bias);
  expect_shape(bias, {problem.n}, "[N]");
  expect_indices(x_perm);
  expect_shape(x_perm, {problem.k}, "[K]");
  if (!call.runs_kernels()) return call.run_reference();

  const Tensor& out = call.output(0, shape_with_last(x, problem.n), x.type());
  if (out.elements() == 0) return;
  set_operands(problem, weight, x, bias, out);
  problem.x_perm = indices(x_perm);
  const bool copied_scales = align_rows(scales, scales.element_bytes());
  const bool copied_zeros = zeros && align_rows(zeros, 1);
  problem.constant_weights = call.flag("constant_weights") && !copied_scales && !copied_zeros;
  const Int4Scales views{strided<const void, 2>(scales), dtype_of(scales), strided<const int8_t, 2>(zeros),
                         group_size};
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
  expect_shape(x_scales, shape_with_last(x, problem.k / kFp4PerScale), "[..., K / 16]");
  return m;
}

void fp4_gemv_op(Call& call) {
  const Tensor& weight = call.tensor("weight");
  const Tensor& alpha = call.tensor("alpha");
  const Tensor& bias = call.tensor("bias");
  Tensor& weight_scales = call.tensor("weight_scales");
  Tensor& x = call.tensor("x");
  Tensor& x_scales = call.tensor("x_scales");

  expect_type(weight, {Type::u8, Type::e2m1x2});
  if (weight.rank() != 3) expect_rank(weight, 2, "[N, K / 2] or [L, N, K / 2]");
  Problem problem = check_weight(weight, kFp4PerByte);
  expect_type(weight_scales, {Type::e4m3});
  expect_shape(weight_scales, shape_with_last(weight, problem.k / kFp4PerScale), "[..., N, K / 16]");
  problem.m = check_fp4_activations(call, weight, problem);
  check_alpha(alpha, problem);
  expect_float(bias);
  if (weight.rank() == 3 && bias.rank() == 2) {
    expect_shape(bias, {problem.batches, problem.n}, "[L, N]");
  } else {
    expect_shape(bias, {problem.n}, "[N]");
  }
  const Type out_type = call.dtype("out_dtype").value_or(x_scales ? Type::f16 : x.type());
  if (!is_float(out_type)) call.label("out_dtype").must_be("float16, bfloat16 or float32, got ", out_type);
  if (!call.runs_kernels()) return call.run_reference();

  const Tensor& out = call.output(0, shape_with_last(x, problem.n), out_type);
  if (out.elements() == 0) return;
  set_operands(problem, weight, x, bias, out);
  if (x_scales) {
    const auto [batch_stride, row_stride] = activation_strides(x_scales, weight);
    problem.x_scales = {static_cast<const uint8_t*>(x_scales.data()),
                        {batch_stride, row_stride, x_scales.stride(-1)}};
  }
  problem.alpha = {static_cast<const float*>(alpha.data()),
                   {broadcast_stride(alpha, -2), broadcast_stride(alpha, -1)}};
  // The caller's promise does not cover a copy that is still being written.
  const bool copied_scales = align_rows(weight_scales, kFp4ScaleAlignment);
  problem.constant_weights = call.flag("constant_weights") && !copied_scales;
  fp4_gemv(problem, Fp4Scales{row_starts(weight_scales)}, call.gpu());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(DECODEOPS_NAMESPACE, m) {
  define<gemv_int4_op>(m,
                       "gemv_int4(Tensor weight, Tensor scales, Tensor x, Tensor? zeros=None, "
                       "Tensor? bias=None, *, int? group_size=None, Tensor? x_perm=None, "
                       "bool constant_weights=False) -> Tensor");
  define<fp4_gemv_op>(m,
                      "fp4_gemv(Tensor weight, Tensor weight_scales, Tensor x, Tensor? x_scales=None, "
                      "Tensor? alpha=None, Tensor? bias=None, ScalarType? out_dtype=None, *, "
                      "bool constant_weights=False) -> Tensor");
}

}  // namespace decodeops::gemv
