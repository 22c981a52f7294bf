// lightning_attention_decode. The state is read once and written once, and all else is small beside it.
//
// An output element needs one column of the state, so a block takes a strip of columns, and no sum crosses
// blocks. A thread holds eight rows of four columns, and asks for all of them at once. Narrow strips spread a
// small call over the GPU, and wide ones reach memory in longer runs. Both add in the same order.
#include "core/dispatch.h"
#include "device/pending_octet.cuh"
#include "device/row_slices.cuh"
#include "device/warp.cuh"
#include "lightning/slots.cuh"

namespace decodeops::lightning {
namespace {

constexpr int kRows = 8;              // Of a thread: one octet of q and of k
constexpr int kColumns = 4;           // Of a thread: one vector
constexpr int kBandRows = 4 * kRows;  // Their shares are added in pairs, and the bands' sums one by one
constexpr int kMaxThreads = 512;

template <int kWidth>
struct Strip {
  static constexpr int kSize = kWidth;
  static constexpr int kLanes = kWidth / kColumns;  // Across one row
  static constexpr int kBandWarps = kBandRows / kRows * kLanes / kWarpSize;

  static int warps(int key_size) { return ceil_div(key_size, kBandRows) * kBandWarps; }
};

using Narrow = Strip<32>;
using Wide = Strip<128>;

struct Call : DecodeParams {
  RowSlices blocks;  // A request's: every strip of every head
  Divisor strips;    // Of a head
};

__device__ inline float4 times(float a, float4 x) { return {a * x.x, a * x.y, a * x.z, a * x.w}; }

__device__ inline float4 multiply_add(float a, float4 x, float4 y) {
  return {fmaf(a, x.x, y.x), fmaf(a, x.y, y.y), fmaf(a, x.z, y.z), fmaf(a, x.w, y.w)};
}

// Updates this thread's tile of the state, and returns its share of four outputs.
template <DType kDType>
__device__ inline float4 advance_tile(const Call& call, int request, int slot, int head, int row,
                                      int column) {
  const float* past = &element_at(call.past_state, slot, head, row) + column;
  float4 tile[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) tile[i] = load_evict_first(past + i * call.past_state.stride[2]);
  PendingOctet pending_q, pending_k, pending_v;
  pending_q.fetch(typed_row_at<kDType>(call.q, request, head), row / 8, kDType);
  pending_k.fetch(typed_row_at<kDType>(call.k, request, head), row / 8, kDType);
  pending_v.fetch(typed_row_at<kDType>(call.v, request, head), column / 8, kDType);
  const float decay = expf(-PendingFloat(call.slopes, head).get(call.slopes, 0));

  const Octet q = pending_q.get(kDType), k = pending_k.get(kDType), v = pending_v.get(kDType);
  const float4 values = column % 8 == 0 ? float4{v[0], v[1], v[2], v[3]} : float4{v[4], v[5], v[6], v[7]};
  float* next = &element_at(call.state, slot, head, row) + column;
  float4 share = {};
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const float4 updated = multiply_add(k[i], values, times(decay, tile[i]));
    store_evict_first(next + i * call.state.stride[2], updated);
    share = multiply_add(q[i], updated, share);
  }
  return share;
}

// Gives thread i, if the strip has a column i, the sum of the block's shares of that column.
template <class Strip>
__device__ inline float sum_strip(float4 share) {
  float* of_warps = reinterpret_cast<float*>(dynamic_shared());  // [warps, Strip::kSize]
  const auto sum_rows = [](float x) { return sum_lanes<Strip::kLanes>(x); };
  share = {sum_rows(share.x), sum_rows(share.y), sum_rows(share.z), sum_rows(share.w)};
  const int warp = warp_id();
  if (lane_id() < Strip::kLanes) at<float4>(of_warps + warp * Strip::kSize + lane_id() * kColumns) = share;
  __syncthreads();
  float sum = 0;
  if (threadIdx.x >= Strip::kSize) return sum;
  for (int first = 0; first < warp_count(); first += Strip::kBandWarps) {
    const auto of_warp = [&](int i) { return of_warps[(first + i) * Strip::kSize + threadIdx.x]; };
    sum += Strip::kBandWarps == 1 ? of_warp(0) : (of_warp(0) + of_warp(1)) + (of_warp(2) + of_warp(3));
  }
  return sum;
}

// Two wide blocks must fit a multiprocessor, so that one loads while the other stores.
template <DType kDType, class Strip>
__global__ void __launch_bounds__(kMaxThreads, kIsHopper&& std::is_same_v<Strip, Wide> ? 2 : 0)
    decode_kernel(const __grid_constant__ Call call) {
  warm_parameters(call);
  const int request = call.blocks.row(), head = call.strips.divide(call.blocks.slice());
  const int first_column = (call.blocks.slice() - head * call.strips.value) * Strip::kSize;
  const int row = threadIdx.x / Strip::kLanes * kRows;
  const int column = first_column + threadIdx.x % Strip::kLanes * kColumns;
  const bool has_tile = row < call.key_size && column < call.value_size;
  if constexpr (std::is_same_v<Strip, Narrow>) {
    // A line for each thread. The slot may not be final yet, but a wrong prefetch is harmless.
    const int guess = slot_of(call, request);
    if (has_tile && guess >= 0) {
      prefetch_line(&element_at(call.past_state, guess, head, row + threadIdx.x % kRows) + column);
    }
  }
  wait_for_prior_kernels();
  let_next_kernel_start();

  const int slot = slot_of(call, request);
  float4 share = {};
  if (has_tile && slot >= 0) share = advance_tile<kDType>(call, request, slot, head, row, column);
  const float sum = sum_strip<Strip>(share);
  const int out_column = first_column + threadIdx.x;
  if (threadIdx.x < Strip::kSize && out_column < call.value_size) {
    store_float(typed_row_at<kDType>(call.out, request, head), out_column, kDType, slot >= 0 ? sum : NAN);
  }
}

template <class Strip>
void launch_strips(const DecodeParams& params, const Gpu& gpu) {
  const int strips = ceil_div(params.value_size, Strip::kSize), warps = Strip::warps(params.key_size);
  const Call call = {params, RowSlices(params.heads * strips), Divisor(strips)};
  const LaunchShape shape = {call.blocks.grid(params.batch), warps * kWarpSize,
                             warps * Strip::kSize * int{sizeof(float)}};
  with_float_type(params.q.dtype, [&](auto dtype) {
    launch<decode_kernel<decltype(dtype)::value, Strip>>(gpu, shape, call);
  });
}

}  // namespace

void lightning_attention_decode(const DecodeParams& params, const Gpu& gpu) {
  const bool fits =
      params.value_size % Wide::kSize == 0 && Wide::warps(params.key_size) * kWarpSize <= kMaxThreads;
  const int64_t wide_strips = int64_t{params.batch} * params.heads * (params.value_size / Wide::kSize);
  if (fits && wide_strips >= 2 * gpu.device.multiprocessors) return launch_strips<Wide>(params, gpu);
  launch_strips<Narrow>(params, gpu);
}

}  // namespace decodeops::lightning
