// lightning_attention_decode. The state is read once and written once, and all else is small beside it.
//
// An output element needs one column of the state, so a block takes a strip of columns, one cache line wide,
// and no sum crosses blocks. A thread holds eight rows of four columns, and asks for all of them at once.
#include "core/dispatch.h"
#include "device/pending_octet.cuh"
#include "device/row_slices.cuh"
#include "device/warp.cuh"
#include "lightning/kernels.h"

namespace decodeops::lightning {
namespace {

constexpr int kRows = 8;     // Of a thread: one octet of q and of k
constexpr int kColumns = 4;  // Of a thread: one vector
constexpr int kStripLanes = 8;
constexpr int kStripColumns = kStripLanes * kColumns;
constexpr int kMaxThreads = 512;  // One for each element of the longest key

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
__device__ inline float4 advance_tile(const Call& call, int request, int slot, int head, int row, int column) {
  const float* past = &element_at(call.past_state, slot, head, row) + column;
  float4 tile[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) tile[i] = at<float4>(past + i * call.past_state.stride[2]);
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
    at<float4>(next + i * call.state.stride[2]) = updated;
    share = multiply_add(q[i], updated, share);
  }
  return share;
}

// Gives thread i of the first kStripColumns the sum of the block's shares of column i.
__device__ inline float sum_strip(float4 share) {
  float* of_warps = reinterpret_cast<float*>(dynamic_shared());  // [warps, kStripColumns]
  share = {sum_lanes<kStripLanes>(share.x), sum_lanes<kStripLanes>(share.y), sum_lanes<kStripLanes>(share.z),
           sum_lanes<kStripLanes>(share.w)};
  const int warp = warp_id();
  if (lane_id() < kStripLanes) at<float4>(of_warps + warp * kStripColumns + lane_id() * kColumns) = share;
  __syncthreads();
  float sum = 0;
  if (threadIdx.x < kStripColumns) {
    for (int i = 0; i < warp_count(); ++i) sum += of_warps[i * kStripColumns + threadIdx.x];
  }
  return sum;
}

template <DType kDType>
__global__ void __launch_bounds__(kMaxThreads) decode_kernel(const __grid_constant__ Call call) {
  warm_parameters(call);
  const int request = call.blocks.row(), head = call.strips.divide(call.blocks.slice());
  const int first_column = (call.blocks.slice() - head * call.strips.value) * kStripColumns;
  const int row = threadIdx.x / kStripLanes * kRows;
  const int column = first_column + threadIdx.x % kStripLanes * kColumns;
  wait_for_prior_kernels();
  let_next_kernel_start();

  const int slot = call.slots.data ? load_index(call.slots, request) : request;
  const bool has_state = slot >= 0 && slot < call.slot_count;
  float4 share = {};
  if (has_state && row < call.key_size && column < call.value_size) {
    share = advance_tile<kDType>(call, request, slot, head, row, column);
  }
  const float sum = sum_strip(share);
  const int out_column = first_column + threadIdx.x;
  if (threadIdx.x < kStripColumns && out_column < call.value_size) {
    store_float(typed_row_at<kDType>(call.out, request, head), out_column, kDType, has_state ? sum : NAN);
  }
}

}  // namespace

void lightning_attention_decode(const DecodeParams& params, const Gpu& gpu) {
  const int strips = ceil_div(params.value_size, kStripColumns);
  const Call call = {params, RowSlices(params.heads * strips), Divisor(strips)};
  const int warps = ceil_div(params.key_size / kRows * kStripLanes, kWarpSize);
  const LaunchShape shape = {call.blocks.grid(params.batch), warps * kWarpSize,
                             warps * kStripColumns * int{sizeof(float)}};
  with_float_type(params.q.dtype,
                  [&](auto dtype) { launch<decode_kernel<decltype(dtype)::value>>(gpu, shape, call); });
}

}  // namespace decodeops::lightning
