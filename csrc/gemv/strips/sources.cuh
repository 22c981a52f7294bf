// What a lane copies of a strip.
#pragma once

#include "device/memory.cuh"
#include "gemv/strips/call.cuh"

namespace decodeops::gemv {

// Rows of weights or of x. A lane copies 16 bytes of every fourth.
template <bool kIsReadOnce>
class RowSource {
 public:
  __device__ static uint32_t lane_offset() {
    return UnitTile::offset(lane_id() / 16 * 8 + lane_id() / 8 % 2, lane_id() % 8);
  }

  __device__ RowSource(const void* first, const int64_t& stride, int rows)
      : first_(pinned(static_cast<const uint8_t*>(first) + lane_id() / 8 * stride + lane_id() % 8 * 16)),
        stride_(stride),
        live_rows_(pinned(rows - lane_id() / 8)) {}

  // Spare rows stay as they are: they reach only spare sums.
  __device__ void request(SharedAddress to, int unit, uint32_t byte, bool is_live) const {
    const uint8_t* from = first_ + byte + unit * kUnitRows * stride_;
#pragma unroll
    for (int i = 0; i < 4; ++i, from += 4 * stride_) {
      if (unit * kUnitRows + 4 * i >= live_rows_) continue;
      const SharedAddress place = UnitTile::skip_rows(to, 2 * i);
      kIsReadOnce ? stream_async(place, from, is_live) : copy_async<16>(place, from, is_live);
    }
  }

 private:
  const uint8_t* const first_;
  const int64_t& stride_;
  const int live_rows_;  // From the lane's first on
};

// What goes on the sums of a strip.
struct StripScales {
  float upper, lower;  // Of the lane's two rows in a unit of x
  float2 blocks;       // Of the two blocks of weights that the panel can meet
};

// The scales follow a unit of x. Its first 16 lanes fetch those of x, and the next two those of the blocks.
class ScaleSource {
 public:
  __device__ ScaleSource(const StripCall& call, const Panel& panel) : call_(call) {
    const bool is_of_x = lane_id() < kUnitRows;
    const Strided<const float, 3>& scales = is_of_x ? call.bytes.x_scales : call.bytes.block_scales;
    const int row = lane_id() + (is_of_x ? 0 : panel.first_row / kScaleBlock - kUnitRows);
    live_rows_ = pinned(is_of_x ? call.m - lane_id()
                                : scales.data && row * kScaleBlock < panel.first_row + panel.rows);
    first_ = pinned(&element_at(scales, panel.batch, row, 0));
    stride_ = scales.stride[2];
  }

  __device__ void request(SharedAddress x_unit, uint32_t byte) const {
    if (live_rows_ > 0)
      copy_async<4>(entry(x_unit, lane_id()), first_ + byte / kUnitRowBytes * stride_, true);
  }

  __device__ StripScales read(SharedAddress x_unit) const {
    const SharedAddress upper = entry(x_unit, dealt_row());
    return {load_shared<float>(upper), load_shared<float>(upper + 2 * sizeof(float)),
            call_.bytes.block_scales.data ? load_shared<float2>(entry(x_unit, kUnitRows)) : float2{1, 1}};
  }

 private:
  __device__ static SharedAddress entry(SharedAddress x_unit, int i) {
    return x_unit + kUnitBytes + i * sizeof(float);
  }

  const StripCall& call_;
  const float* first_;
  int64_t stride_;  // Along K
  int live_rows_;   // From the lane's first on
};

}  // namespace decodeops::gemv
