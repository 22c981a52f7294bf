// The last step of a wide product whose K was split.
#include "gemv/wide.cuh"

namespace decodeops::gemv {
namespace {

constexpr int kLoadsInFlight = 8;

// The grid is [slice of N, rows of x in turn, batch]. A thread takes four outputs of a row.
__global__ void __launch_bounds__(kSmallThreads) add_splits_kernel(const __grid_constant__ WideCall call) {
  let_next_kernel_start();
  const int n = 4 * (blockIdx.x * kSmallThreads + threadIdx.x), batch = blockIdx.z, terms = terms_of(call);
  PendingAffine pending[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) pending[i].fetch(call, batch, min(n + i, call.n - 1));
  wait_for_prior_kernels();
  if (n >= call.n) return;

  const int64_t split_stride = int64_t{call.columns} * call.partial_pitch;
  for (int m = blockIdx.y; m < call.m; m += gridDim.y) {
    float sums[4] = {};
#pragma unroll 1
    for (int column = m * terms; column < (m + 1) * terms; ++column) {
      const float* from = call.partial_row(batch, 0, column) + n;
#pragma unroll 1
      for (int first = 0; first < call.splits; first += kLoadsInFlight) {
        float4 parts[kLoadsInFlight] = {};
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; ++i, from += split_stride) {
          if (first + i < call.splits) parts[i] = at<float4>(from);
        }
        for (const float4& part : parts)
          sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = pending[i].get(call)(sums[i]);
    char* row = row_at(call.out, batch, m);
    if (call.n % 4 == 0 && call.out.dtype != DType::f32) {
      at<uint2>(row + 2 * n) = {pack(sums[0], sums[1], call.out.dtype),
                                pack(sums[2], sums[3], call.out.dtype)};
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (n + i < call.n) store_float(row, n + i, call.out.dtype, sums[i]);
      }
    }
  }
}

}  // namespace

void add_splits(const WideCall& call, const Gpu& gpu) {
  const int slices = ceil_div(call.n, 4 * kSmallThreads);
  const int rows_at_once = std::clamp(tune("ADD", 4) * gpu.device.multiprocessors / slices, 1, call.m);
  launch<add_splits_kernel>(gpu, {dim3(slices, rows_at_once, call.batches), kSmallThreads}, call);
}

}  // namespace decodeops::gemv
