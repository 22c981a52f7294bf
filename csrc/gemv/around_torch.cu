// What goes before or after torch's matrix product, when many rows meet 8-bit weights.
#include <algorithm>

#include "device/launch.cuh"
#include "gemv/bytes.cuh"
#include "gemv/output.cuh"

namespace decodeops::gemv {
namespace {

constexpr int kThreads = 256;
constexpr int kMostGridRows = 65535;

// The grid is [slice of a row's octets, row], and loops over any further rows.
LaunchShape by_octet(int rows, int columns) {
  return {dim3(ceil_div(columns / 8, kThreads), std::min(rows, kMostGridRows)), kThreads};
}

__global__ void __launch_bounds__(kThreads) dequantize_bytes_kernel(const __grid_constant__ ByteMatrix p) {
  const int octet = blockIdx.x * kThreads + threadIdx.x;
  wait_for_prior_kernels();
  let_next_kernel_start();
  if (8 * octet >= p.columns) return;
  for (uint32_t row = blockIdx.y; row < static_cast<uint32_t>(p.rows); row += gridDim.y) {
    const uint2 bytes = at<uint2>(&element_at(p.bytes, row) + 8 * octet);
    const float scale = element_at(p.scales, row / p.rows_per_scale, 8 * octet / kScaleBlock);
    Octet values = unpack_octet(widen_octet<half>(bytes, p.type), DType::f16);
    for (float& value : values.value) value *= scale;
    store_octet(static_cast<bfloat16*>(p.out) + int64_t{row} * p.columns, octet, DType::bf16, values);
  }
}

struct Sums : Problem {
  const void* data;
  int first_m;
};

__global__ void __launch_bounds__(kThreads) scale_sums_kernel(const __grid_constant__ Sums p) {
  constexpr int kRowsInFlight = 4;
  const int octet = blockIdx.x * kThreads + threadIdx.x;
  wait_for_prior_kernels();
  let_next_kernel_start();
  if (8 * octet >= p.n) return;
  Affine affine[8];
#pragma unroll
  for (int i = 0; i < 8; ++i)
    affine[i] = {element_at(p.alpha, 0, 8 * octet + i), load_float(p.bias, 8 * octet + i, 0)};
  for (int first = blockIdx.y * kRowsInFlight; first < p.m; first += gridDim.y * kRowsInFlight) {
    Octet sums[kRowsInFlight];
    float scales[kRowsInFlight];
#pragma unroll
    for (int row = 0; row < kRowsInFlight; ++row) {
      const int64_t m = min(first + row, p.m - 1);
      sums[row] = load_octet(static_cast<const float*>(p.data) + m * p.n, octet, DType::f32);
      scales[row] = element_at(p.bytes.x_scales, 0, p.first_m + m, 0);
    }
#pragma unroll
    for (int row = 0; row < kRowsInFlight; ++row) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float sum =
            p.x.dtype == DType::i8 ? static_cast<float>(bits_as<int>(sums[row][i])) : sums[row][i];
        sums[row][i] = affine[i](sum * scales[row]);
      }
      if (first + row < p.m)
        store_octet(row_at(p.out, 0, p.first_m + first + row), octet, p.out.dtype, sums[row]);
    }
  }
}

}  // namespace

void dequantize_bytes(const ByteMatrix& matrix, const Gpu& gpu) {
  launch<dequantize_bytes_kernel>(gpu, by_octet(ceil_div(matrix.rows, 4), matrix.columns), matrix);
}

void scale_sums(const Problem& problem, const void* sums, int first_m, int rows, const Gpu& gpu) {
  Sums params = {problem, sums, first_m};
  params.m = rows;
  launch<scale_sums_kernel>(gpu, by_octet(ceil_div(rows, 8), problem.n), params);
}

}  // namespace decodeops::gemv
