// Makes bf16 of a scaled 8-bit matrix, for the products that do not take it as it is.
#include <algorithm>

#include "device/launch.cuh"
#include "gemv/formats/bytes.cuh"

namespace decodeops::gemv {
namespace {

constexpr int kThreads = 256;
constexpr int kMostGridRows = 65535;

// The grid is [slice of a row's octets, row], and loops over any further rows.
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

}  // namespace

void dequantize_bytes(const ByteMatrix& matrix, const Gpu& gpu) {
  const dim3 grid(ceil_div(matrix.columns / 8, kThreads), std::min(ceil_div(matrix.rows, 4), kMostGridRows));
  launch<dequantize_bytes_kernel>(gpu, {grid, kThreads}, matrix);
}

}  // namespace decodeops::gemv
