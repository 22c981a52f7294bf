// The 8-bit quantisers on a small, dense tensor. Such a call lasts as long as one thread does, so a thread
// takes just four values. A group is then a warp, whose largest value takes one instruction to find.
#include "quantize/small_bytes.h"

#include "core/dispatch.h"
#include "device/byte_codes.cuh"
#include "device/launch.cuh"
#include "device/warp.cuh"

namespace decodeops::quantize {
namespace {

constexpr int kThreads = 512;
constexpr int kGroup = 4 * kWarpSize;
constexpr int kMostMultiprocessorThreads = 1024;

struct Call {
  const void* x;
  uint32_t* codes;
  float* scales;
  const float* scale;
  uint32_t threads;
  bool power_of_two;
};

template <DType kDType>
__device__ inline float4 load_four(const void* x, uint32_t i) {
  if (kDType == DType::f32) return static_cast<const float4*>(x)[i];
  const uint2 pairs = static_cast<const uint2*>(x)[i];
  const float2 low = unpack(pairs.x, kDType), high = unpack(pairs.y, kDType);
  return {low.x, low.y, high.x, high.y};
}

__device__ inline uint32_t largest_in_warp(float4 x) {
  return __reduce_max_sync(kAllLanes, largest_magnitude(Octet{{x.x, x.y, x.z, x.w}}));
}

template <DType kDType, bool kIsInt8, bool kIsGiven>
__global__ void __launch_bounds__(kThreads) small_dense_kernel(const __grid_constant__ Call call) {
  const uint32_t thread = blockIdx.x * kThreads + threadIdx.x;
  wait_for_prior_kernels();
  let_next_kernel_start();
  if (thread >= call.threads) return;  // Whole warps

  const float4 values = load_four<kDType>(call.x, thread);
  const float scale = kIsGiven ? *call.scale : scale_for(largest_in_warp(values), kIsInt8, call.power_of_two);
  call.codes[thread] = encode<kIsInt8, kIsGiven>(values, __frcp_rn(scale));
  if ((kIsGiven ? thread : lane_id()) == 0) call.scales[thread / kWarpSize] = scale;
}

template <DType kDType, bool kIsInt8>
void launch_small_dense(const Call& call, const Gpu& gpu) {
  const LaunchShape shape = {dim3(ceil_div<uint32_t>(call.threads, kThreads)), kThreads};
  if (call.scale) return launch<small_dense_kernel<kDType, kIsInt8, true>>(gpu, shape, call);
  launch<small_dense_kernel<kDType, kIsInt8, false>>(gpu, shape, call);
}

}  // namespace

bool try_small_dense(const QuantizeBytesParams& params, const Gpu& gpu) {
  const int64_t threads = int64_t{params.m} * params.k / 4;
  const bool is_small = threads > 0 && threads <= kMostMultiprocessorThreads * gpu.device.multiprocessors;
  const bool is_dense = params.k % kGroup == 0 && (params.m == 1 || params.x.stride[0] == params.k);
  if (!is_small || !is_dense || !(params.scale || params.group_size == kGroup)) return false;
  const Call call = {params.x.data, static_cast<uint32_t*>(params.codes), params.scales,
                     params.scale,  static_cast<uint32_t>(threads),       params.power_of_two};
  with_float_type(params.x.dtype, [&](auto dtype) {
    constexpr DType kDType = decltype(dtype)::value;
    params.is_int8 ? launch_small_dense<kDType, true>(call, gpu)
                   : launch_small_dense<kDType, false>(call, gpu);
  });
  return true;
}

}  // namespace decodeops::quantize
