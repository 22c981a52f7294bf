// argmax: the index of each row's largest logit.
#include <algorithm>

#include "core/dispatch.h"
#include "device/launch.cuh"
#include "device/memory.cuh"
#include "device/warp.cuh"
#include "sampling/kernels.h"
#include "sampling/rank.cuh"

namespace decodeops::sampling {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kBlocksPerMultiprocessor = 4;
constexpr int kLoadsInFlight = 4;

struct ArgmaxCall : ArgmaxParams {
  int slices = 1;
  Rank* slice_winners = nullptr;  // [rows, slices]
};

// The grid is [row, slice]. The slices take turns at the row's aligned 16-byte vectors.
template <DType kDType>
__global__ void __launch_bounds__(kMaxThreads) argmax_kernel(const __grid_constant__ ArgmaxCall call) {
  constexpr int kWidth = 16 / bytes_of(kDType);
  const char* row = row_at(call.logits, blockIdx.x);
  const int head =
      min(call.columns, static_cast<int>(-reinterpret_cast<uintptr_t>(row) % 16) / bytes_of(kDType));
  const int vectors = (call.columns - head) / kWidth, tail = head + vectors * kWidth;
  const uint4* body = reinterpret_cast<const uint4*>(row + head * bytes_of(kDType));
  const int thread = blockIdx.y * blockDim.x + threadIdx.x, threads = gridDim.y * blockDim.x;

  wait_for_prior_kernels();
  let_next_kernel_start();

  // A thread meets its logits in order, so a strict comparison keeps the first of equals, and the first NaN.
  float best_logit = -INFINITY;
  int best_index = thread < vectors ? head + thread * kWidth : 0;
  for (int first = thread; first < vectors; first += kLoadsInFlight * threads) {
    uint4 loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * threads < vectors) loaded[i] = body[first + i * threads];
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * threads >= vectors) break;
      const uint4 bits = loaded[i];
      const Octet x = kDType == DType::f32 ? Octet{{bits_as<float>(bits.x), bits_as<float>(bits.y),
                                                    bits_as<float>(bits.z), bits_as<float>(bits.w)}}
                                           : unpack_octet(bits, kDType);
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        if (!(x[j] <= best_logit) && best_logit == best_logit)
          best_logit = x[j], best_index = head + (first + i * threads) * kWidth + j;
      }
    }
  }
  Rank best = rank_of_any(best_logit, best_index);
  if (thread < head + call.columns - tail) {
    const int index = thread < head ? thread : tail + (thread - head);
    best = max(best, rank_of_any(load_float(row, index, kDType), index));
  }

  auto* warp_winners = reinterpret_cast<Rank*>(dynamic_shared());
  best = max_lanes(best);
  if (lane_id() == 0) warp_winners[threadIdx.x / kWarpSize] = best;
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  best = max_lanes(lane_id() < warp_count() ? warp_winners[lane_id()] : 0);
  if (lane_id() != 0) return;
  if (call.slices == 1) {
    call.out[blockIdx.x] = index_of(best);
  } else {
    call.slice_winners[blockIdx.x * call.slices + blockIdx.y] = best;
  }
}

// A warp to a row, and a lane to a slice.
__global__ void __launch_bounds__(kWarpSize)
    argmax_of_slices_kernel(const __grid_constant__ ArgmaxCall call) {
  let_next_kernel_start();
  wait_for_prior_kernels();
  const Rank best =
      max_lanes(lane_id() < call.slices ? call.slice_winners[blockIdx.x * call.slices + lane_id()] : 0);
  if (lane_id() == 0) call.out[blockIdx.x] = index_of(best);
}

}  // namespace

void argmax(const ArgmaxParams& params, const Gpu& gpu) {
  const int vectors = params.columns / (16 / bytes_of(params.logits.dtype)) + 1;
  const int threads = std::min(kMaxThreads, round_up(ceil_div(vectors, kLoadsInFlight), kWarpSize));
  ArgmaxCall call = {params};
  // A second launch costs about as much as two rounds of loads.
  if (vectors > 2 * kLoadsInFlight * threads) {
    call.slices = std::clamp(kBlocksPerMultiprocessor * gpu.device.multiprocessors / params.rows, 1,
                             std::min(kWarpSize, vectors / threads));
  }
  if (call.slices > 1) {
    call.slice_winners = static_cast<Rank*>(gpu.scratch(params.rows * call.slices * sizeof(Rank)));
  }

  const LaunchShape shape = {dim3(params.rows, call.slices), threads, kWarpSize * sizeof(Rank)};
  with_float_type(params.logits.dtype,
                  [&](auto dtype) { launch<argmax_kernel<decltype(dtype)::value>>(gpu, shape, call); });
  if (call.slices > 1) launch<argmax_of_slices_kernel>(gpu, {dim3(params.rows), kWarpSize}, call);
}

}  // namespace decodeops::sampling
