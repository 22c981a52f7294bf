// The kernel for few rows of an 8-bit x, under weights of the same type.
//
// A team of warps takes a panel of weight rows, and each member some strips of it, from top to bottom. So no
// warp needs another's x, and none waits for another until they add up their sums.
#pragma once

#include "gemv/strips/operands.cuh"
#include "gemv/strips/outputs.cuh"
#include "gemv/strips/stream.cuh"

namespace decodeops::gemv {

// The grid is [panels, batch]. A panel has up to kTiles.
template <class Strip, int kTiles>
class StripWarp {
  using Stream = StripStream<kTiles>;
  using Words = typename Stream::Words;
  using Sums = StripSums<kTiles>;

 public:
  __device__ explicit StripWarp(const StripCall& call) : StripWarp(call, warp_id()) {}

  __device__ void run() const {
    const int first_byte = panel_.rows > 0 ? member_ * kUnitRowBytes : call_.k;
    prefetch(first_byte);
    // Not warp_id(), which stream_async() must not see in an address.
    const Stream stream(call_, panel_, first_byte, call_.ring(threadIdx.x / kWarpSize));
    const PanelOutputs<kTiles> outputs(call_, panel_, team_, member_);
    wait_for_prior_kernels();
    const auto maps = outputs.fetch_maps();  // Loads return in order, so these go first
    stream.start();
    outputs.keep(maps);

    Sums sums = {};
    multiply(stream, sums);
    outputs.write(sums);
  }

 private:
  __device__ StripWarp(const StripCall& call, int warp)
      : call_(call),
        team_(call.members.divide(warp)),
        member_(warp - team_ * call.members.value),
        panel_(find_panel()) {}

  __device__ Panel find_panel() const {
    const int first_row = (blockIdx.x * call_.teams + team_) * call_.panel_rows;
    return {static_cast<int>(blockIdx.y), first_row, min(call_.panel_rows, call_.n - first_row)};
  }

  // To L2, which is allowed before the kernels ahead have ended.
  __device__ void prefetch(int byte) const {
    const uint8_t* line = &element_at(call_.weight, panel_.batch, panel_.first_row + lane_id()) + byte;
#pragma unroll
    for (int row = 0; row < kTiles * kUnitRows; row += kWarpSize) {
      if (row + lane_id() < min(panel_.rows, call_.prefetch_rows))
        prefetch_line(line + row * call_.weight.stride[1]);
    }
  }

  __device__ void multiply(const Stream& stream, Sums& sums) const {
    // The lane's quads from this row of the panel on lie in its second block.
    const int boundary = pinned(kScaleBlock - panel_.first_row % kScaleBlock - 4 * quad_lane());
    Strip strip;
    StripScales scales;
    const auto take_x = [&](const Words& words, const StripScales& of_strip) {
      strip.set(words), scales = of_strip;
    };
    stream.for_each(take_x, [&](int tile, const Words& words) {
      const float block = tile * kUnitRows < boundary ? scales.blocks.x : scales.blocks.y;
      float parts[2][4] = {};
      strip.multiply(parts, words);
#pragma unroll
      for (int band = 0; band < 2; ++band) {
        const float scale = block * (band == 0 ? scales.upper : scales.lower);
        const float *first = &parts[0][2 * band], *second = &parts[1][2 * band];
        float4& sum = sums[tile][band];
        sum = {fmaf(first[0], scale, sum.x), fmaf(first[1], scale, sum.y), fmaf(second[0], scale, sum.z),
               fmaf(second[1], scale, sum.w)};
      }
    });
  }

  const StripCall& call_;
  const int team_, member_;
  const Panel panel_;
};

template <class Strip, int kTiles>
__global__ void __launch_bounds__(kMostStripWarps* kWarpSize)
    strips_kernel(const __grid_constant__ StripCall call) {
  StripWarp<Strip, kTiles>(call).run();
}

}  // namespace decodeops::gemv
