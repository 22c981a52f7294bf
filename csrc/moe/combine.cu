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

// Read in place of a missing row. Skipping the load instead would cost a dozen instructions.
__device__ const uint4 kZeros[2] = {};

struct Call : CombineParams {
  RowSlices slices;
};

// Each lane looks up one choice, for the whole warp.
struct Choice {
  int64_t offset;  // Of its row of y, in elements
  float weight;
  bool has_row;
};

// A bad row is never read: it gets a NaN weight instead.
__device__ inline Choice load_choice(const Call& call, int token) {
  const int choice = min(lane_id(), call.top_k - 1);
  const Floats weights = {call.weights.data, 1, call.weights.dtype};
  const PendingFloat weight(weights, choice, token * call.weights.stride[0]);
  const int64_t row = call.rows.indices.data
                          ? load_wide_index(call.rows.indices, token * call.rows.stride + choice)
                          : token * call.top_k + choice;
  const bool counts = lane_id() < call.top_k && row != kDropped;
  const bool has_row = counts && row >= 0 && row < call.y_rows;
  const float given = weight.get(weights, 0);
  return {static_cast<int>(row) * call.y.stride[0], has_row ? given : counts ? NAN : 0, has_row};
}

template <DType kDType>
__global__ void __launch_bounds__(kThreads) combine_kernel(const __grid_constant__ Call call) {
  warm_parameters(call);
  const int token = call.slices.row(), place = call.slices.slice() * kThreads + threadIdx.x;
  const int octet = min(place, call.columns / 8 - 1);  // Threads past the end stay, for the shuffles
  const char* column = static_cast<const char*>(call.y.data) + octet * 8 * bytes_of(kDType);
  wait_for_prior_kernels();
  let_next_kernel_start();

  PendingOctet residual;
  if (call.residual.data) residual.fetch(typed_row_at<kDType>(call.residual, token), octet, kDType);
  const Choice mine = load_choice(call, token);
  const uint32_t with_rows = __ballot_sync(kAllLanes, mine.has_row);
  Octet sum = residual.get(kDType);
#pragma unroll 1
  for (int first = 0; first < call.top_k; first += kLoadsInFlight) {
    PendingOctet terms[kLoadsInFlight];
    float weights[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const char* term = column + from_lane(mine.offset * bytes_of(kDType), first + i);
      terms[i].fetch(with_rows >> first & 1 << i ? term : static_cast<const void*>(kZeros), 0, kDType);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) weights[i] = from_lane(mine.weight, first + i);
    wait_for_all(terms);
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const Octet term = terms[i].get(kDType);
#pragma unroll
      for (int j = 0; j < 8; ++j) sum[j] = fmaf(weights[i], term[j], sum[j]);
    }
  }
  if (place == octet) store_octet(typed_row_at<kDType>(call.out, token), octet, kDType, sum);
}

}  // namespace

void moe_combine(const CombineParams& params, const Gpu& gpu) {
  const Call call = {params, RowSlices(ceil_div(params.columns / 8, kThreads))};
  with_float_type(params.y.dtype, [&](auto dtype) {
    launch<combine_kernel<decltype(dtype)::value>>(gpu, {call.slices.grid(params.tokens), kThreads}, call);
  });
}

}  // namespace decodeops::moe
