// The narrow kernel's residual. A panel's part comes to shared memory with x, so that no trip to memory
// follows the last barrier.
#pragma once

#include "gemv/narrow/call.cuh"

namespace decodeops::gemv {

// Each row is copied in the aligned pieces that cover it, and keeps its offset within the first.
class PanelResidual {
 public:
  __device__ PanelResidual(const NarrowCall& call, int first_row)
      : call_(call), first_byte_(bytes_before(first_row)) {}

  // A warp takes a row.
  __device__ void request(int m) const {
    if (m >= call_.m) return;
    const char* from = static_cast<const char*>(call_.residual.data) +
                       m * call_.residual_row_stride * call_.residual_bytes + (first_byte_ & ~15);
    const int live_bytes = bytes_before(call_.n) - (first_byte_ & ~15);
#pragma unroll 1
    for (int byte = 16 * lane_id(); byte < call_.residual_pitch; byte += 16 * kWarpSize)
      copy_some_async(start_of(m) + byte, from + byte, max(0, min(16, live_bytes - byte)));
  }

  // `row` counts the panel's weight rows, and is a multiple of 4.
  __device__ SharedAddress address(int m, int row) const {
    return start_of(m) + (first_byte_ & 15) + bytes_before(row);
  }

  // Four neighbouring values, as two pairs: gating halves their alignment.
  __device__ static float4 load(SharedAddress first, DType dtype) {
    const auto pair = [&](int i) {
      return dtype == DType::f32 ? load_shared<float2>(first + 8 * i)
                                 : unpack(load_shared<uint32_t>(first + 4 * i), dtype);
    };
    const float2 low = pair(0), high = pair(1);
    return {low.x, low.y, high.x, high.y};
  }

 private:
  __device__ int bytes_before(int row) const { return (row >> call_.gated) * call_.residual_bytes; }

  __device__ SharedAddress start_of(int m) const {
    return shared_address(dynamic_shared()) + call_.residual_offset + m * call_.residual_pitch;
  }

  const NarrowCall& call_;
  const int first_byte_;
};

}  // namespace decodeops::gemv
