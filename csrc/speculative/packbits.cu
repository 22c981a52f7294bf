// segment_packbits: eight bools to a byte, with each segment starting on a byte of its own.
#include <algorithm>

#include "device/launch.cuh"
#include "device/memory.cuh"
#include "speculative/kernels.h"

namespace decodeops::speculative {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerMultiprocessor = 8;

// The grid is [segment, slice], and the slices take turns at the segment's bytes. A segment may start at any
// address, so the bools are loaded one by one. A thread's eight loads travel together, and share their lines.
__global__ void __launch_bounds__(kThreads) packbits_kernel(const __grid_constant__ PackbitsParams p) {
  warm_parameters(p);
  wait_for_prior_kernels();
  let_next_kernel_start();

  const int64_t segment = blockIdx.x;
  const int64_t x_begin = load_wide_index(p.x_indptr, segment),
                x_end = load_wide_index(p.x_indptr, segment + 1);
  const int64_t out_begin = load_wide_index(p.out_indptr, segment),
                out_end = load_wide_index(p.out_indptr, segment + 1);
  // Without short circuits, or each load would wait for the test before it.
  const bool is_in_x = (x_begin >= 0) & (x_begin <= x_end) & (x_end <= p.x_size);
  const bool is_in_out = (out_begin >= 0) & (out_begin <= out_end) & (out_end <= p.out_size);
  if (!(is_in_x & is_in_out)) return;
  const int64_t bits = x_end - x_begin;
  if (bits > 8 * (out_end - out_begin)) return;

#pragma unroll 1
  for (int64_t byte = blockIdx.y * kThreads + threadIdx.x; 8 * byte < bits; byte += gridDim.y * kThreads) {
    const uint8_t* bools = p.x + x_begin + 8 * byte;
    const int count = static_cast<int>(min(bits - 8 * byte, int64_t{8}));
    uint32_t loaded[8], packed = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) loaded[i] = i < count ? bools[i] : 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) packed += loaded[i] << i;
    p.out[out_begin + byte] = static_cast<uint8_t>(packed);
  }
}

}  // namespace

void segment_packbits(const PackbitsParams& params, const Gpu& gpu) {
  // The lengths are on the device. Allow for twice their mean, within one wave of blocks.
  const int64_t wanted = ceil_div<int64_t>(2 * params.x_size, int64_t{params.segments} * 8 * kThreads);
  const int wave = std::max(kBlocksPerMultiprocessor * gpu.device.multiprocessors / params.segments, 1);
  const auto slices = static_cast<int>(std::min<int64_t>(wanted, wave));
  launch<packbits_kernel>(gpu, {dim3(params.segments, slices), kThreads}, params);
}

}  // namespace decodeops::speculative
