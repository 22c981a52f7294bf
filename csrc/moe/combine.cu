// moe_combine. A thread sums one octet of one token over its choices, in their order, so nothing is atomic.
#include "core/dispatch.h"
#include "device/pending_octet.cuh"
#include "device/row_slices.cuh"
#include "device/warp.cuh"
#include "moe/kernels.h"

namespace decodeops::moe {
namespace {

constexpr int kThreads = 128;
constexpr int kLoadsInFlight = 8;
constexpr int kDropped = -1;

struct Call : CombineParams {
  RowSlices slices;
};

struct Choice {
  int row = kDropped;
  float weight = 0;
};

// A bad row is never read: it gets a NaN weight instead.
__device__ inline Choice load_choice(const Call& call, int token, int choice) {
  if (choice >= call.top_k) return {};
  const PendingFloat weight(call.weights.first_row, choice, token * call.weights.row_stride);
  const int64_t row = call.rows.first_row.data
                          ? load_wide_index(call.rows.first_row, token * call.rows.row_stride + choice)
                          : token * call.top_k + choice;
  if (row < 0 || row >= call.y_rows) return {kDropped, row == kDropped ? 0 : NAN};
  return {static_cast<int>(row), weight.get(call.weights.first_row, 0)};
}

template <DType kDType>
__global__ void __launch_bounds__(kThreads) combine_kernel(const __grid_constant__ Call call) {
  warm_parameters(call);
  const int token = call.slices.row(), octet = call.slices.slice() * kThreads + threadIdx.x;
  const bool is_live = 8 * octet < call.columns;
  wait_for_prior_kernels();
  let_next_kernel_start();

  PendingOctet residual;
  if (is_live && call.residual.data) residual.fetch(typed_row_at<kDType>(call.residual, token), octet, kDType);
  const Choice mine = load_choice(call, token, lane_id());
  Octet sum = residual.get(kDType);
#pragma unroll 1
  for (int first = 0; first < call.top_k; first += kLoadsInFlight) {
    PendingOctet terms[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int row = from_lane(mine.row, first + i);
      if (is_live && row != kDropped) terms[i].fetch(typed_row_at<kDType>(call.y, row), octet, kDType);
    }
    wait_for_all(terms);
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const float weight = from_lane(mine.weight, first + i);
      const Octet term = terms[i].get(kDType);
#pragma unroll
      for (int j = 0; j < 8; ++j) sum[j] = fmaf(weight, term[j], sum[j]);
    }
  }
  if (is_live) store_octet(typed_row_at<kDType>(call.out, token), octet, kDType, sum);
}

}  // namespace

void moe_combine(const CombineParams& params, const Gpu& gpu) {
  const Call call = {params, RowSlices(ceil_div(params.columns / 8, kThreads))};
  with_float_type(params.y.dtype, [&](auto dtype) {
    launch<combine_kernel<decltype(dtype)::value>>(gpu, {call.slices.grid(params.tokens), kThreads}, call);
  });
}

}  // namespace decodeops::moe
