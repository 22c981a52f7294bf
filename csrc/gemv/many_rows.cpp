#include "gemv/many_rows.h"

#include <algorithm>
#include <vector>

#include "binding/checks.h"
#include "binding/other_ops.h"
#include "binding/to_views.h"
#include "core/cublas.h"

namespace decodeops::gemv {
namespace {

using namespace binding;
namespace ivalue = torch::stable::detail;

// cuBLAS takes neither rows that overlap nor a stride beyond an int.
bool suits_cublas(int64_t row_stride, int k) { return row_stride >= k && row_stride <= kMaxInt; }

int64_t bytes_in_16_bits(const Problem& problem) { return int64_t{2} * problem.n * problem.k; }

StableIValue x_dtype(Call& call) {
  const bool is_half = call.tensor("x").type() == Type::f16;
  return ivalue::from(std::optional(is_half ? aoti_torch_dtype_float16() : aoti_torch_dtype_bfloat16()));
}

bool is_plain_product(Call& call, const Problem& problem) {
  return !problem.batch_invariant && !problem.x_perm.data && !problem.gated && !problem.residual.data &&
         call.tensor("weight").rank() == 2;
}

Tensor dequantized(Call& call, ByteMatrix matrix) {
  Tensor out =
      Tensor::allocate({matrix.rows, matrix.columns}, Type::bf16, call.device(), call.label("a temporary"));
  matrix.out = out.data();
  dequantize_bytes(matrix, call.gpu());
  return out;
}

// Of fp32 or int32, without any scale. torch's own scales come in fewer kinds, and differ between its
// versions.
Tensor byte_sums(Call& call, const Tensor& x, const Tensor& transposed_weight) {
  const int64_t bytes = 4 * x.size(0) * transposed_weight.size(1);
  if (x.type() == Type::i8)
    return dispatch(call, "aten::_int_mm", bytes, {required(x), required(transposed_weight)});
  Tensor one = Tensor::allocate({1}, Type::f32, call.device(), call.label("a temporary"));
  one = dispatch(call, "aten::ones_like", 4,
                 {required(one), optional({}), optional({}), optional({}), optional({}), optional({})});
  return dispatch(
      call, "aten::_scaled_mm", bytes,
      {required(x), required(transposed_weight), required(one), required(one), optional({}), optional({}),
       ivalue::from(std::optional(aoti_torch_dtype_float32())), ivalue::from(false)});
}

}  // namespace

// An 8-bit x would be dequantised to bf16. With a ragged N, cuBLAS may round the product before it adds a
// bias.
bool suits_16_bit_gemm(Call& call, const Problem& problem, int most_rows) {
  const Tensor& bias = call.tensor("bias");
  const DType dtype = problem.has_byte_x() ? DType::bf16 : problem.x.dtype;
  const bool is_dequantized = !is_float(call.tensor("weight").type());
  return problem.m > most_rows && is_plain_product(call, problem) && bytes_of(dtype) == 2 &&
         (is_dequantized || suits_cublas(problem.weight.stride[1] / 2, problem.k)) &&
         problem.out.dtype == dtype && (!bias || (problem.bias.dtype == dtype && problem.n % 8 == 0));
}

bool suits_torch_in_8_bits(Call& call, const Problem& problem) {
  constexpr int kMostInt8Inputs = (1 << 17) - 1;  // More could overflow int32
  constexpr int kLongK = 8192, kByteKTile = 128;
  const Type type = call.tensor("weight").type();
  if (problem.m <= kMost8BitRows || !is_plain_product(call, problem) || call.tensor("x").type() != type)
    return false;
  const bool has_row_scales = problem.alpha.data && !problem.bytes.changes_along_k();
  const bool has_plain_layout = problem.n % 16 == 0 && suits_cublas(problem.x.stride[1], problem.k) &&
                                suits_cublas(problem.weight.stride[1], problem.k);
  // cuBLAS's split-K may leave out a partial k-tile of a long K (see core/cublas.cu), and torch cannot forbid
  // it.
  if (problem.k > kLongK && problem.k % kByteKTile != 0) return false;
  // GPUs with clusters, Hopper's and later, all have FP8 tensor cores.
  return has_row_scales && has_plain_layout &&
         (type == Type::i8 ? problem.k <= kMostInt8Inputs
                           : type == Type::e4m3 && call.gpu().device.clusters[2] > 0);
}

// Passes bound the memory of the sums. They are even, since torch refuses INT8 products of 16 rows or fewer.
void multiply_bytes_by_torch(Call& call, const Problem& problem) {
  constexpr int kMostPassRows = 2048;
  const Tensor weight = call.tensor("weight").view({problem.k, problem.n}, {1, problem.weight.stride[1]});
  const Tensor x = call.tensor("x").view({problem.m, problem.k}, {problem.x.stride[1], 1});
  for (int passes = (problem.m - 1) / kMostPassRows + 1, first = 0; passes > 0; --passes) {
    const int rows = (problem.m - first) / passes;
    const Tensor part = dispatch(
        call, "aten::narrow", 0,
        {required(x), ivalue::from(int64_t{0}), ivalue::from(int64_t{first}), ivalue::from(int64_t{rows})});
    scale_sums(problem, byte_sums(call, part, weight).data(), first, rows, call.gpu());
    first += rows;
  }
}

void dequantize_x(Call& call, Problem& problem) {
  if (!problem.has_byte_x()) return;
  const auto& [scales, strides] = problem.bytes.x_scales;
  const Tensor& x = call.tensor("x") =
      dequantized(call, {problem.m,
                         problem.k,
                         {static_cast<const uint8_t*>(problem.x.data), {problem.x.stride[1]}},
                         problem.x.dtype,
                         {scales, {strides[1], strides[2]}}});
  problem.x = {x.data(), {0, problem.k}, DType::bf16};
}

Tensor dequantized_bytes(Call& call, const Problem& problem) {
  ByteMatrix matrix = {problem.n,
                       problem.k,
                       {problem.weight.data, {problem.weight.stride[1]}},
                       dtype_of(call.tensor("weight")),
                       {problem.alpha.data, {problem.alpha.stride[1], 0}}};
  if (const auto& [scales, strides] = problem.bytes.block_scales; scales) {
    matrix.scales = {scales, {strides[1], strides[2]}};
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

void multiply_by_cublas(Call& call, const Problem& problem, const Tensor& weight) {
  Tensor &x = call.tensor("x"), &bias = call.tensor("bias");
  int64_t x_stride = problem.x.stride[1];
  if (!suits_cublas(x_stride, problem.k)) {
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
                    problem.out.data},
                   handle, gpu);
}

}  // namespace decodeops::gemv
