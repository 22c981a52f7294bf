// The wide kernel's scales that go on a whole unit's sums: those of x, and those of blocks of weights.
#pragma once

#include "gemv/wide/slabs.cuh"

namespace decodeops::gemv {

// A warp's rows lie in one block. Each lane holds the scale of one unit, so the warp waits for a load only
// once in 32 units.
class UnitScales {
 public:
  __device__ UnitScales(const Call& call, int batch, int first_row, int first_chunk)
      : call_(call), batch_(batch), first_row_(first_row), first_chunk_(first_chunk) {
    fetch(0);
  }

  // Call it for each unit in turn. `of_x` is the unit's line of scales in the slabs.
  template <int kBands>
  __device__ void add_scaled(float (&sums)[kBands][4], const float (&unit_sums)[kBands][4], int unit,
                             SharedAddress of_x) {
    const float block = from_lane(held_, unit % kWarpSize);
    if ((unit + 1) % kWarpSize == 0) fetch(unit + 1);
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const auto x = load_shared<float2>(of_x + (8 * band + 2 * quad_lane()) * sizeof(float));
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sums[band][i] = fmaf(unit_sums[band][i], block * (i % 2 == 0 ? x.x : x.y), sums[band][i]);
    }
  }

 private:
  __device__ void fetch(int first_unit) {
    const Strided<const float, 3>& scales = call_.bytes.block_scales;
    const int chunk = first_chunk_ + first_unit + lane_id();
    if (scales.data && chunk < call_.chunks && first_row_ < call_.n)
      held_ = element_at(scales, batch_, first_row_ / kScaleBlock, chunk);
  }

  const Call& call_;
  const int batch_, first_row_, first_chunk_;
  float held_ = 1;
};

}  // namespace decodeops::gemv
