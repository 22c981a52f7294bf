// rmsnorm and fused_add_rmsnorm. A block takes a row. Its shape follows from the row's length alone, so the
// order of the sum, and with it the result, is the same in any batch.
#include <algorithm>

#include "core/dispatch.h"
#include "device/block.cuh"
#include "device/launch.cuh"
#include "device/pending_octet.cuh"
#include "norm/kernels.h"

namespace decodeops::norm {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kThreadOctets = 2;

struct Call : RmsnormParams {
  float one_over_columns = 0;
};

// 1 / the row's root mean square, from each thread's sum of squares.
__device__ inline float inverse_rms(const Call& call, float squares) {
  squares = reduce_block(squares, 0.0f, dynamic_shared(), [](float x) { return sum_lanes(x); });
  return rsqrtf(fmaf(squares, call.one_over_columns, call.eps));
}

template <DType kDType>
__device__ inline Octet rounded(const Octet& x) {
  return kDType == DType::f32 ? x : unpack_octet(pack_octet(x, kDType), kDType);
}

// Keeps the row in registers, so there is one trip to memory.
template <DType kDType, DType kWeight, bool kAdds>
__global__ void __launch_bounds__(kMaxThreads) rmsnorm_kernel(const __grid_constant__ Call call) {
  warm_parameters(call);
  const char* x_row = typed_row_at<kDType>(call.x, blockIdx.x);
  char* residual_row = typed_row_at<kDType>(call.residual, blockIdx.x);
  char* out_row = typed_row_at<kDType>(call.out, blockIdx.x);
  const auto octet = [](int i) -> int { return i * blockDim.x + threadIdx.x; };
  const auto is_live = [&](int i) { return 8 * octet(i) < call.columns; };
  wait_for_prior_kernels();
  let_next_kernel_start();

  PendingOctet x[kThreadOctets], residual[kThreadOctets], weights[kThreadOctets];
#pragma unroll
  for (int i = 0; i < kThreadOctets; ++i) {
    if (is_live(i)) x[i].fetch(x_row, octet(i), kDType);
    if (is_live(i) && kAdds) residual[i].fetch(residual_row, octet(i), kDType);
    if (is_live(i)) weights[i].fetch(call.weight.data, octet(i), kWeight);
  }
  wait_for_all(x, residual, weights);

  Octet values[kThreadOctets];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kThreadOctets; ++i) {
    values[i] = x[i].get(kDType);
    if constexpr (kAdds) {
      const Octet addend = residual[i].get(kDType);
#pragma unroll
      for (int j = 0; j < 8; ++j) values[i][j] += addend[j];
      if (is_live(i)) store_octet(residual_row, octet(i), kDType, values[i]);
      values[i] = rounded<kDType>(values[i]);
    }
    const Octet weight = weights[i].get(kWeight);
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      squares = fmaf(values[i][j], values[i][j], squares);
      values[i][j] *= weight[j] + call.weight_offset;
    }
  }

  const float scale = inverse_rms(call, squares);
#pragma unroll
  for (int i = 0; i < kThreadOctets; ++i) {
#pragma unroll
    for (int j = 0; j < 8; ++j) values[i][j] *= scale;
    if (is_live(i)) store_octet(out_row, octet(i), kDType, values[i]);
  }
}

// For rows that are too long for registers, or are no whole number of octets: two passes, by elements.
__global__ void __launch_bounds__(kMaxThreads) rmsnorm_any_length_kernel(const __grid_constant__ Call call) {
  const DType dtype = call.x.dtype;
  const char* x_row = row_at(call.x, blockIdx.x);
  char* row = row_at(call.residual.data ? call.residual : call.x, blockIdx.x);
  char* out_row = row_at(call.out, blockIdx.x);
  wait_for_prior_kernels();
  let_next_kernel_start();

  float squares = 0;
  for (int i = threadIdx.x; i < call.columns; i += blockDim.x) {
    if (call.residual.data)
      store_float(row, i, dtype, load_float(x_row, i, dtype) + load_float(row, i, dtype));
    const float value = load_float(row, i, dtype);
    squares = fmaf(value, value, squares);
  }
  const float scale = inverse_rms(call, squares);
  for (int i = threadIdx.x; i < call.columns; i += blockDim.x) {
    const float weight = load_float(call.weight, i, 1) + call.weight_offset;
    store_float(out_row, i, dtype, load_float(row, i, dtype) * scale * weight);
  }
}

}  // namespace

void rmsnorm(const RmsnormParams& params, const Gpu& gpu) {
  const Call call = {params, 1.0f / params.columns};
  const int threads = round_up(ceil_div(params.columns, 8 * kThreadOctets), kWarpSize);
  const LaunchShape shape = {dim3(params.rows), std::min(threads, kMaxThreads), kWarpSize * sizeof(float)};
  if (params.columns % 8 != 0 || threads > kMaxThreads)
    return launch<rmsnorm_any_length_kernel>(gpu, shape, call);
  with_float_type(params.x.dtype, [&](auto dtype) {
    with_float_type(params.weight.dtype, [&](auto weight) {
      constexpr DType kDType = decltype(dtype)::value, kWeight = decltype(weight)::value;
      if (params.residual.data) return launch<rmsnorm_kernel<kDType, kWeight, true>>(gpu, shape, call);
      launch<rmsnorm_kernel<kDType, kWeight, false>>(gpu, shape, call);
    });
  });
}

}  // namespace decodeops::norm
