#include "gemv/cublas_product.h"

#include <algorithm>

#include "binding/checks.h"
#include "binding/other_ops.h"
#include "core/cublas.h"
#include "gemv/args.h"

namespace decodeops::gemv {
namespace {

using namespace binding;
namespace ivalue = torch::stable::detail;

// cuBLAS takes neither rows that overlap nor a stride beyond an int.
bool is_usable_stride(int64_t row_stride, int k) { return row_stride >= k && row_stride <= kMaxInt; }

int64_t bytes_in_16_bits(const Problem& problem) { return int64_t{2} * problem.n * problem.k; }

StableIValue x_dtype(Call& call) {
  const bool is_half = call.tensor("x").type() == Type::f16;
  return ivalue::from(std::optional(is_half ? aoti_torch_dtype_float16() : aoti_torch_dtype_bfloat16()));
}

Tensor dequantized(Call& call, ByteMatrix matrix) {
  Tensor out =
      Tensor::allocate({matrix.rows, matrix.columns}, Type::bf16, call.device(), call.label("a temporary"));
  matrix.out = out.data();
  dequantize_bytes(matrix, call.gpu());
  return out;
}

// Replaces an 8-bit x, in the call and in the problem, by its values in bf16.
void dequantize_x(Call& call, Problem& problem) {
  if (!problem.has_byte_x()) return;
  const auto& [scales, strides] = problem.x_scales;
  const Tensor& x = call.tensor("x") =
      dequantized(call, {problem.m,
                         problem.k,
                         {static_cast<const uint8_t*>(problem.x.data), {problem.x.stride[1]}},
                         problem.x.dtype,
                         {scales, {strides[1], strides[2]}}});
  problem.x = {x.data(), {0, problem.k}, DType::bf16};
}

Tensor dequantized_bytes(Call& call, const Problem& problem) {
  const Floats& alpha = problem.epilogue.alpha.row;
  ByteMatrix matrix = {problem.n,
                       problem.k,
                       {problem.weight.data, {problem.weight.stride[1]}},
                       dtype_of(call.tensor("weight")),
                       {static_cast<const float*>(alpha.data), {alpha.stride, 0}}};
  if (problem.block_scales.entries.data) {
    matrix.scales = strided<const float, 2>(call.tensor("weight_scales"));
    matrix.rows_per_scale = kScaleBlock;
  }
  return dequantized(call, matrix);
}

Tensor dequantized_int4(Call& call, const Problem& problem) {
  return dispatch(
      call, DECODEOPS_QUALIFY(DECODEOPS_NAMESPACE, "dequantize_int4"), bytes_in_16_bits(problem),
      {required(call.tensor("weight")), required(call.tensor("scales")), optional(call.tensor("zeros")),
       ivalue::from(call.integer("group_size")), optional({}), x_dtype(call)});
}

Tensor dequantized_fp4(Call& call, const Problem& problem) {
  return dispatch(call, DECODEOPS_QUALIFY(DECODEOPS_NAMESPACE, "dequantize_fp4"), bytes_in_16_bits(problem),
                  {required(call.tensor("weight")), required(call.tensor("weight_scales")),
                   optional(call.tensor("alpha")), x_dtype(call)});
}

Tensor normalized_x(Call& call) {
  const Tensor& x = call.tensor("x");
  return dispatch(call, DECODEOPS_QUALIFY(DECODEOPS_NAMESPACE, "rmsnorm"), x.elements() * x.element_bytes(),
                  {required(x), required(call.tensor("norm_weight")), ivalue::from(*call.real("norm_eps")),
                   ivalue::from(false)});
}

Tensor weight_in_16_bits(Call& call, const Problem& problem, WeightFormat format) {
  if (format == WeightFormat::bytes) return dequantized_bytes(call, problem);
  return format == WeightFormat::int4 ? dequantized_int4(call, problem) : dequantized_fp4(call, problem);
}

}  // namespace

// An 8-bit x would be dequantised to bf16. Quantised weights are known to be within fp16's range only if
// their scales are fp16 themselves. With a ragged N, cuBLAS may round the product before it adds a bias.
bool suits_cublas(Call& call, const Problem& problem, const Weights& weights) {
  const DType dtype = problem.has_byte_x() ? DType::bf16 : problem.x.dtype;
  const bool weights_suit =
      weights.format == WeightFormat::plain
          ? is_usable_stride(problem.weight.stride[1] / 2, problem.k)
          : dtype == DType::bf16 || (dtype == DType::f16 && weights.scales.dtype == dtype);
  const bool scales_suit =
      weights.format != WeightFormat::bytes || call.tensor("weight_scales").type() == Type::f32;
  const Epilogue& epilogue = problem.epilogue;
  const Floats& bias = epilogue.bias.row;
  const bool bias_suits = !bias.data || (bias.dtype == dtype && problem.n % 8 == 0);
  // On Hopper, cuBLAS's split-K leaves out the last k-tile of some long K if it is not full, as at K = 53256.
  const bool k_suits = problem.k <= 8192 || problem.k % 256 == 0;
  const bool fuses = problem.prologue.x_perm.data || problem.prologue.gate != Activation::none ||
                     epilogue.activation != Activation::none || epilogue.residual.data;
  return weights_suit && scales_suit && bias_suits && k_suits && epilogue.out.dtype == dtype && !fuses &&
         call.tensor("weight").rank() == 2;
}

void multiply_by_cublas(Call& call, Problem problem, const Weights& weights) {
  const bool is_plain = weights.format == WeightFormat::plain;
  const Tensor temporary = is_plain ? Tensor() : weight_in_16_bits(call, problem, weights.format);
  const Tensor& weight = is_plain ? call.tensor("weight") : temporary;
  if (problem.prologue.norm_weight.data)
    set_x(problem, call.tensor("x") = normalized_x(call), call.tensor("weight"));
  dequantize_x(call, problem);

  Tensor &x = call.tensor("x"), &bias = call.tensor("bias");
  int64_t x_stride = problem.x.stride[1];
  if (!is_usable_stride(x_stride, problem.k)) {
    make_dense(x);
    x_stride = problem.k;
  }
  align_rows(bias, kVectorBytes);
  const Rows<1> weight_rows = {
      weight.data(), {std::max<int64_t>(weight.stride(0), problem.k)}, dtype_of(weight)};

  const Gpu gpu = call.gpu();
  void* const handle = backend::blas_handle();
  if (!handle) explain_failure(call, "cuBLAS", 0);
  cublas::multiply({problem.m,
                    problem.n,
                    problem.k,
                    {x.data(), {x_stride}, dtype_of(x)},
                    weight_rows,
                    bias.data(),
                    problem.epilogue.out.data},
                   handle, gpu);
}

}  // namespace decodeops::gemv
