// Widens an FP8 or FP4 x once, ahead of the many blocks that read each of its rows.
#include <algorithm>

#include "device/launch.cuh"
#include "gemv/bytes.cuh"
#include "gemv/experts.h"

namespace decodeops::gemv {
namespace {

constexpr int kThreads = 128;
constexpr int kMaxGridRows = 65535;

__device__ Octet load_fp8(const QuantizedRows& p, int row, int octet) {
  const uint2 codes = at<uint2>(row_at(p.codes, row) + 8 * octet);
  const float scale =
      p.scales.data ? load_float(row_at(p.scales, row), 8 * octet / kScaleBlock, DType::f32) : 1;
  const uint2 low = widen<half, ByteType::e4m3>(codes.x), high = widen<half, ByteType::e4m3>(codes.y);
  Octet x = unpack_octet({low.x, low.y, high.x, high.y}, DType::f16);
  for (float& value : x.value) value *= scale;
  return x;
}

__device__ Octet load_fp4(const QuantizedRows& p, int row, int octet) {
  uint32_t pairs[4];
  spread_e2m1<half>(pairs, at<uint32_t>(row_at(p.codes, row) + 4 * octet));
  const uint32_t scale_code = at<uint8_t>(row_at(p.scales, row) + octet / 2);
  const float scale = unpack<half>(fp8_to_halves<e4m3, 0, 1>(scale_code)).x * 0x1p14f;
  Octet x;
  for (int i = 0; i < 4; ++i)
    x[i] = unpack<half>(pairs[i]).x * scale, x[i + 4] = unpack<half>(pairs[i]).y * scale;
  return x;
}

__global__ void __launch_bounds__(kThreads) dequantize_rows_kernel(const __grid_constant__ QuantizedRows p) {
  wait_for_prior_kernels();
  let_next_kernel_start();
  const int octet = blockIdx.x * kThreads + threadIdx.x;
  if (8 * octet >= p.k) return;
  for (int row = blockIdx.y; row < p.rows; row += gridDim.y) {
    const Octet x = p.codes.dtype == DType::e4m3 ? load_fp8(p, row, octet) : load_fp4(p, row, octet);
    store_octet(row_at(p.out, row), octet, p.out.dtype, x);
  }
}

}  // namespace

void dequantize_rows(const QuantizedRows& params, const Gpu& gpu) {
  const dim3 grid(ceil_div(params.k / 8, kThreads), std::min(params.rows, kMaxGridRows));
  launch<dequantize_rows_kernel>(gpu, {grid, kThreads}, params);
}

}  // namespace decodeops::gemv
