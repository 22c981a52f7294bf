// Schemas, checks and allocation of the quantize family.
#include <algorithm>
#include <tuple>

#include "binding/checks.h"
#include "binding/registry.h"
#include "binding/to_views.h"
#include "binding/weights.h"
#include "quantize/kernels.h"

namespace decodeops::quantize {
namespace {

using namespace binding;

void dequantize_int4_op(Call& call) {
  Tensor& scales = call.tensor("scales");
  const WeightShape shape = check_int4_weight(call);
  const Type out_type = expect_float_dtype(call, "out_dtype", scales.type());
  if (!call.runs_kernels()) return;

  const Tensor& out = call.output(0, {shape.n, shape.k}, out_type);
  if (out.elements() == 0) return;
  DequantizeInt4Params params;
  params.n = shape.n;
  params.k = shape.k;
  params.group_size = shape.group_size;
  params.weight = row_starts(call.tensor("weight"));
  params.scales = aligned_rows<1>(scales, 1);
  params.zeros = strided<const int8_t, 2>(call.tensor("zeros"));
  params.x_perm = indices(call.tensor("x_perm"));
  params.out = rows<1>(out);
  dequantize_int4(params, call.gpu());
}

void dequantize_fp4_op(Call& call) {
  const Tensor& weight = call.tensor("weight");
  const Tensor& scales = call.tensor("weight_scales");
  const WeightShape shape = check_fp4_weight(call);
  const Type out_type = expect_float_dtype(call, "out_dtype", Type::bf16);
  if (!call.runs_kernels()) return;

  const Tensor& out = call.output(0, weight.shape().with_last(shape.k), out_type);
  if (out.elements() == 0) return;
  DequantizeFp4Params params;
  params.batches = shape.batches;
  params.n = shape.n;
  params.k = shape.k;
  params.weight = row_starts(weight);
  params.scales = {static_cast<const uint8_t*>(scales.data()),
                   {broadcast_stride(scales, -3), scales.stride(-2), scales.stride(-1)}};
  params.has_e8m0_scales = shape.group_size == kMxfp4PerScale;
  params.alpha = per_row(call.tensor("alpha"));
  params.out = {out.data(), {broadcast_stride(out, -3), shape.k}, dtype_of(out)};
  dequantize_fp4(params, call.gpu());
}

// Returns M and K.
std::pair<int, int> check_activations(const Tensor& x, int step) {
  expect_float(x);
  if (x.rank() == 0 || x.size(-1) == 0 || x.size(-1) > kMaxMatrixSize || x.size(-1) % step != 0) {
    x.label().must_be("of shape [..., K] with K a positive multiple of ", step, " up to ", kMaxMatrixSize,
                      ", got ", x.shape());
  }
  return {expect_rows(x, "[..., K]"), x.size(-1)};
}

void expect_one_scale(const Tensor& scale) {
  expect_type(scale, {Type::f32});
  expect_one_element(scale);
}

void quantize_fp4_op(Call& call) {
  constexpr int kStep = kVectorBytes * kFp4PerByte;  // As fp4_gemv asks of K
  const Tensor& global_scale = call.tensor("global_scale");
  Tensor& x = call.tensor("x");

  QuantizeFp4Params params;
  std::tie(params.m, params.k) = check_activations(x, kStep);
  expect_one_scale(global_scale);
  if (!call.runs_kernels()) return;

  const Tensor& codes = call.output(0, x.shape().with_last(params.k / kFp4PerByte), Type::u8);
  const Tensor& scales = call.output(1, x.shape().with_last(params.k / kFp4PerScale), Type::e4m3);
  if (params.m == 0) return;
  params.x = flat_rows(x, kVectorBytes);
  params.global_scale = static_cast<const float*>(global_scale.data());
  params.codes = static_cast<uint32_t*>(codes.data());
  params.scales = static_cast<uint8_t*>(scales.data());
  quantize_fp4(params, call.gpu());
}

// The values that share a scale, or 0 if all do.
int check_grouping(Call& call, int k) {
  const bool is_static = static_cast<bool>(call.tensor("scale"));
  const bool has_one_scale = is_static || call.flag("per_tensor");
  if (is_static && call.flag("power_of_two"))
    call.label("power_of_two").must_be("False with a given scale, got True");
  if (!call.integer("group_size")) return has_one_scale ? 0 : k;
  const int group_size = expect_within(call, "group_size", 8, kMaxMatrixSize);
  if (group_size % 8 != 0) call.label("group_size").must_be("a multiple of 8, got ", group_size);
  if (has_one_scale) call.label("group_size").must_be("None with one scale for the tensor, got ", group_size);
  return std::min(group_size, k);
}

template <Type kCode>
void quantize_bytes_op(Call& call) {
  const Tensor& scale = call.tensor("scale");
  Tensor& x = call.tensor("x");

  QuantizeBytesParams params;
  std::tie(params.m, params.k) = check_activations(x, 8);
  expect_one_scale(scale);
  params.group_size = check_grouping(call, params.k);
  if (!call.runs_kernels()) return;

  const std::vector<int64_t> scales_shape = params.group_size
                                                ? x.shape().with_last((params.k - 1) / params.group_size + 1)
                                                : std::vector<int64_t>{1};
  params.codes = call.output(0, x.shape(), kCode).data();
  const Tensor& scales = call.output(1, scales_shape, Type::f32);
  if (scales.elements() == 0) return;
  params.x = flat_rows(x, kVectorBytes);
  params.scale = static_cast<const float*>(scale.data());
  params.scales = static_cast<float*>(scales.data());
  params.is_int8 = kCode == Type::i8;
  params.power_of_two = call.flag("power_of_two");
  quantize_bytes(params, call.gpu());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(DECODEOPS_NAMESPACE, m) {
  define<dequantize_int4_op>(
      m,
      "dequantize_int4(Tensor weight, Tensor scales, Tensor? zeros=None, *, "
      "int? group_size=None, Tensor? x_perm=None, ScalarType? out_dtype=None) -> Tensor");
  define<dequantize_fp4_op>(m,
                            "dequantize_fp4(Tensor weight, Tensor weight_scales, Tensor? alpha=None, *, "
                            "ScalarType? out_dtype=None) -> Tensor");
  define<quantize_fp4_op>(m, "quantize_fp4(Tensor x, Tensor? global_scale=None) -> (Tensor, Tensor)");
  const std::string to_bytes =
      "Tensor x, Tensor? scale=None, *, int? group_size=None, bool per_tensor=False, "
      "bool power_of_two=False) -> (Tensor, Tensor)";
  define<quantize_bytes_op<Type::e4m3>>(m, "quantize_fp8(" + to_bytes);
  define<quantize_bytes_op<Type::i8>>(m, "quantize_int8(" + to_bytes);
}

}  // namespace decodeops::quantize
