// quantize_fp8 and quantize_int8. A scale for each row or group takes one kernel. A scale for the whole
// tensor is either given, or found by a kernel before.
#include <algorithm>

#include "core/dispatch.h"
#include "device/block.cuh"
#include "device/byte_codes.cuh"
#include "device/launch.cuh"
#include "quantize/kernels.h"
#include "quantize/small_bytes.h"
#include "quantize/spans.cuh"

namespace decodeops::quantize {
namespace {

constexpr int kThreads = 256;  // Where a team is a warp or less
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kMaxThreads = 1024;
constexpr int kReductionBytes = kWarpSize * sizeof(uint32_t);

struct Call : QuantizeBytesParams {
  Spans spans;
  int lane_bits = 0;           // A team within a warp has 2^lane_bits lanes
  uint32_t* maxima = nullptr;  // One from each block of find_largest_kernel
  int maxima_count = 0;
};

__device__ inline float scale_for(const Call& call, uint32_t largest) {
  return decodeops::scale_for(largest, call.is_int8, call.power_of_two);
}

// One branch around all of a thread's encoding spares a kernel for each format.
template <class Encode>
__device__ inline void with_format(const Call& call, Encode encode_all) {
  call.is_int8 ? encode_all(std::true_type()) : encode_all(std::false_type());
}

__device__ inline uint2* codes_of(const Call& call, const Share& share) {
  return static_cast<uint2*>(call.codes) + int64_t{share.row} * (call.k / 8);
}

__device__ inline uint32_t largest_in_block(uint32_t largest) {
  return reduce_block(largest, 0u, dynamic_shared(),
                      [](uint32_t x) { return __reduce_max_sync(kAllLanes, x); });
}

__device__ inline uint32_t largest_in_team(uint32_t largest, int lanes) {
#pragma unroll
  for (int bit = 1; bit < kWarpSize; bit *= 2) {
    if (bit < lanes) largest = max(largest, __shfl_xor_sync(kAllLanes, largest, bit));
  }
  return largest;
}

// Each span has a scale of its own. What does not fit the registers of a whole block is read twice.
template <DType kDType, bool kWholeBlock>
__global__ void __launch_bounds__(kWholeBlock ? kMaxThreads : kThreads)
    quantize_spans_kernel(const __grid_constant__ Call call) {
  warm_parameters(call);
  const int team_size = kWholeBlock ? blockDim.x : 1 << call.lane_bits;
  const int member = kWholeBlock ? threadIdx.x : threadIdx.x & (team_size - 1);
  const uint32_t span =
      kWholeBlock ? blockIdx.x : blockIdx.x * (kThreads >> call.lane_bits) + (threadIdx.x >> call.lane_bits);
  const Share share = call.spans.share(span, member, team_size);
  const char* row = typed_row_at<kDType>(call.x, share.row);
  uint2* codes = codes_of(call, share);
  wait_for_prior_kernels();
  let_next_kernel_start();

  const Held<kDType> held(row, share);
  uint32_t largest = held.largest();
#pragma unroll 1
  for (int i = kOctets; kWholeBlock && share.has(i); ++i) {
    largest = max(largest, largest_magnitude(load_octet(row, share.octet(i), kDType)));
  }
  const float scale =
      scale_for(call, kWholeBlock ? largest_in_block(largest) : largest_in_team(largest, team_size));
  const float reciprocal = __frcp_rn(scale);
  if (member == 0 && share.has(0)) call.scales[span] = scale;
  with_format(call, [&](auto is_int8) {
    const auto encoded = [&](const Octet& values) {
      return encode<decltype(is_int8)::value, false>(values, reciprocal);
    };
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      const uint2 eight = encoded(held[i]);
      if (share.has(i)) codes[share.octet(i)] = eight;
    }
#pragma unroll 1
    for (int i = kOctets; kWholeBlock && share.has(i); ++i) {
      codes[share.octet(i)] = encoded(load_octet(row, share.octet(i), kDType));
    }
  });
}

// A warp to a span, here and in the next kernel.
template <DType kDType>
__global__ void __launch_bounds__(kMaxThreads) find_largest_kernel(const __grid_constant__ Call call) {
  warm_parameters(call);
  wait_for_prior_kernels();
  let_next_kernel_start();

  uint32_t largest = 0;
  for (uint32_t span = blockIdx.x * warp_count() + threadIdx.x / kWarpSize; span < call.spans.count();
       span += gridDim.x * warp_count()) {
    const Share share = call.spans.share(span, lane_id(), kWarpSize);
    largest = max(largest, Held<kDType>(typed_row_at<kDType>(call.x, share.row), share).largest());
  }
  largest = largest_in_block(largest);
  if (threadIdx.x == 0) call.maxima[blockIdx.x] = largest;
}

template <DType kDType>
__global__ void __launch_bounds__(kThreads) quantize_tensor_kernel(const __grid_constant__ Call call) {
  warm_parameters(call);
  const Share share = call.spans.share(blockIdx.x * kWarps + threadIdx.x / kWarpSize, lane_id(), kWarpSize);
  const char* row = typed_row_at<kDType>(call.x, share.row);
  uint2* codes = codes_of(call, share);
  if (!call.maxima) wait_for_prior_kernels();  // Else find_largest_kernel has waited for x
  const Held<kDType> held(row, share);
  if (call.maxima) wait_for_prior_kernels();
  let_next_kernel_start();

  const int thread = threadIdx.x;
  const float scale =
      call.scale ? *call.scale
                 : scale_for(call, largest_in_block(thread < call.maxima_count ? call.maxima[thread] : 0));
  const float reciprocal = __frcp_rn(scale);
  if (blockIdx.x == 0 && thread == 0) *call.scales = scale;
  with_format(call, [&](auto is_int8) {
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      const uint2 eight = encode<decltype(is_int8)::value, true>(held[i], reciprocal);
      if (share.has(i)) codes[share.octet(i)] = eight;
    }
  });
}

template <DType kDType>
void quantize_spans(const QuantizeBytesParams& params, int span, const Gpu& gpu) {
  Call call = {params, Spans(params.m, params.k / 8, span / 8)};
  const int team_size = ceil_div(span / 8, kOctets);
  if (team_size > kWarpSize) {
    const int threads = std::min(round_up(team_size, kWarpSize), kMaxThreads);
    return launch<quantize_spans_kernel<kDType, true>>(
        gpu, {dim3(call.spans.count()), threads, kReductionBytes}, call);
  }
  call.lane_bits = ceil_log2(team_size);
  const dim3 grid(ceil_div<uint32_t>(call.spans.count(), kThreads >> call.lane_bits));
  launch<quantize_spans_kernel<kDType, false>>(gpu, {grid, kThreads}, call);
}

// Leaves at most one maximum for each thread of a block of quantize_tensor_kernel.
template <DType kDType>
void find_largest(Call& next, const Gpu& gpu) {
  Call call = next;
  call.spans = Spans(call.m, call.k / 8, kWarpSize * kOctets);
  const int most_blocks = std::min(kThreads, gpu.device.multiprocessors);
  const uint32_t warps =
      std::clamp<uint32_t>(ceil_div<uint32_t>(call.spans.count(), most_blocks), 4, kWarpSize);
  next.maxima_count = static_cast<int>(std::min<uint32_t>(ceil_div(call.spans.count(), warps), most_blocks));
  next.maxima = call.maxima = static_cast<uint32_t*>(gpu.scratch(next.maxima_count * sizeof(uint32_t)));
  launch<find_largest_kernel<kDType>>(
      gpu, {dim3(next.maxima_count), static_cast<int>(warps) * kWarpSize, kReductionBytes}, call);
}

template <DType kDType>
void quantize_tensor(const QuantizeBytesParams& params, const Gpu& gpu) {
  Call call = {params, Spans(params.m, params.k / 8, kWarpSize * kOctets)};
  if (!params.scale && params.m > 0) find_largest<kDType>(call, gpu);
  const dim3 grid(std::max(ceil_div<uint32_t>(call.spans.count(), kWarps), 1u));
  launch<quantize_tensor_kernel<kDType>>(gpu, {grid, kThreads, kReductionBytes}, call);
}

}  // namespace

void quantize_bytes(const QuantizeBytesParams& params, const Gpu& gpu) {
  if (try_small_dense(params, gpu)) return;
  with_float_type(params.x.dtype, [&](auto dtype) {
    constexpr DType kDType = decltype(dtype)::value;
    const bool fits_one_block = params.m == 1 && params.k <= 8 * kOctets * kMaxThreads;
    if (params.group_size > 0) return quantize_spans<kDType>(params, params.group_size, gpu);
    if (fits_one_block && !params.scale) return quantize_spans<kDType>(params, params.k, gpu);
    quantize_tensor<kDType>(params, gpu);
  });
}

}  // namespace decodeops::quantize
