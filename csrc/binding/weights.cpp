#include "binding/weights.h"

#include <algorithm>

#include "binding/checks.h"
#include "binding/to_views.h"

namespace decodeops::binding {
namespace {

constexpr int kGroupStep = 32;
constexpr int kMaxBatches = 65535;  // A grid's outer dimensions

}  // namespace

// Rows are read in whole vectors, which sets the multiple that K must be.
WeightShape check_sizes(const Tensor& weight, int per_element, const char* layout) {
  WeightShape shape;
  if (weight.rank() == 3) shape.batches = expect_count(weight, "matrices", weight.size(0), 0, kMaxBatches);
  shape.n = expect_count(weight, "rows", weight.size(-2), 0, kMaxMatrixSize);
  const int64_t elements = weight.size(-1), per_vector = kVectorBytes / weight.element_bytes();
  if (elements == 0 || elements > kMaxMatrixSize / per_element || elements % per_vector != 0) {
    weight.label().must_be("of shape ", layout, " with K a positive multiple of ", per_vector * per_element,
                           " up to ", kMaxMatrixSize, ", got ", weight.shape());
  }
  shape.k = static_cast<int>(elements) * per_element;
  expect_aligned_rows(weight, kVectorBytes);
  return shape;
}

int check_groups(Call& call, const Tensor& weight, const Tensor& scales, const WeightShape& shape) {
  const bool is_stack = weight.rank() == 3;
  if (const std::optional<int64_t> given = call.integer("group_size")) {
    if (*given < 1 || *given % kGroupStep != 0) {
      call.label("group_size").must_be("a positive multiple of ", kGroupStep, ", got ", *given);
    }
    const int size = static_cast<int>(std::min<int64_t>(*given, shape.k));
    expect_shape(scales, weight.shape().with_last((shape.k + size - 1) / size),
                 is_stack ? "[L, N, ceil(K / group_size)]" : "[N, ceil(K / group_size)]");
    return size;
  }
  const char* layout = is_stack ? "[L, N, groups]" : "[N, groups]";
  expect_rank(scales, weight.rank(), layout);
  const int64_t groups = scales.size(-1);
  expect_shape(scales, weight.shape().with_last(groups), layout);
  if (groups == 0 || shape.k / kGroupStep % groups != 0) {
    scales.label().must_be("of shape [", is_stack ? "L, " : "", "N, K / G] with G a multiple of ", kGroupStep,
                           " that divides K = ", shape.k, ", unless group_size is given, got ",
                           scales.shape());
  }
  return static_cast<int>(shape.k / groups);
}

int check_fp4_scales(const Tensor& weight, const Tensor& scales, const WeightShape& shape) {
  expect_type(scales, {Type::e4m3, Type::e8m0, Type::u8});
  const bool is_nvfp4 = scales.type() == Type::e4m3;
  const int group_size = is_nvfp4 ? kFp4PerScale : kMxfp4PerScale;
  expect_shape(scales, weight.shape().with_last(shape.k / group_size),
               is_nvfp4 ? "[..., N, K / 16]" : "[..., N, K / 32] for MXFP4 (NVFP4's are float8_e4m3fn)");
  return group_size;
}

void check_alpha(const Tensor& alpha, const WeightShape& shape) {
  expect_type(alpha, {Type::f32});
  const auto fits = [&](int dim, int size) {
    return alpha.rank() < -dim || alpha.size(dim) == 1 || alpha.size(dim) == size;
  };
  if (alpha.rank() > 2 || !fits(-1, shape.n) || !fits(-2, shape.batches)) {
    alpha.label().must_be("broadcastable to [L, N] = ", Dims{shape.batches, shape.n}, ", got ",
                          alpha.shape());
  }
}

WeightShape check_16_bit_weight(Call& call) {
  const Tensor& weight = call.tensor("weight");
  expect_type(weight, {Type::f16, Type::bf16});
  expect_rank(weight, 2, "[N, K]");
  return check_sizes(weight, 1, "[N, K]");
}

WeightShape check_8_bit_weight(Call& call) {
  const Tensor& weight = call.tensor("weight");
  expect_type(weight, {Type::e4m3, Type::e5m2, Type::i8});
  if (weight.rank() != 3) expect_rank(weight, 2, "[N, K] or [L, N, K]");
  return check_sizes(weight, 1, "[N, K]");
}

WeightShape check_int4_weight(Call& call) {
  const Tensor& weight = call.tensor("weight");
  const Tensor& scales = call.tensor("scales");
  const Tensor& zeros = call.tensor("zeros");
  const Tensor& x_perm = call.tensor("x_perm");

  expect_type(weight, {Type::i32});
  expect_rank(weight, 2, "[N, K / 8]");
  WeightShape shape = check_sizes(weight, kInt4PerWord, "[N, K / 8]");
  expect_float(scales);
  shape.group_size = check_groups(call, weight, scales, shape);
  expect_type(zeros, {Type::i8});
  expect_shape(zeros, scales.shape(), "[N, groups]");
  expect_indices(x_perm);
  expect_shape(x_perm, {shape.k}, "[K]");
  return shape;
}

WeightShape check_fp4_weight(Call& call) {
  const Tensor& weight = call.tensor("weight");
  const Tensor& scales = call.tensor("weight_scales");

  expect_type(weight, {Type::u8, Type::e2m1x2});
  if (weight.rank() != 3) expect_rank(weight, 2, "[N, K / 2] or [L, N, K / 2]");
  WeightShape shape = check_sizes(weight, kFp4PerByte, "[N, K / 2]");
  shape.group_size = check_fp4_scales(weight, scales, shape);
  check_alpha(call.tensor("alpha"), shape);
  return shape;
}

Strided<const uint8_t, 2> row_starts(const Tensor& tensor) {
  const int64_t bytes = tensor.element_bytes();
  return {static_cast<const uint8_t*>(tensor.data()),
          {broadcast_stride(tensor, -3) * bytes, tensor.stride(-2) * bytes}};
}

Strided<const float, 2> per_row(const Tensor& alpha) {
  return {static_cast<const float*>(alpha.data()),
          {broadcast_stride(alpha, -2), broadcast_stride(alpha, -1)}};
}

}  // namespace decodeops::binding
