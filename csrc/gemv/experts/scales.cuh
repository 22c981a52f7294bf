// The expert kernel's scales. Each warp has two windows: it reads one while the other is filled.
#pragma once

#include "gemv/experts/call.cuh"
#include "gemv/experts/formats.cuh"
#include "gemv/stream.cuh"

namespace decodeops::gemv {

// A window covers `window_chunks` units of one tile. Its copies join the next group of the warp's stream.
template <class Format>
class ScaleWindows {
  static constexpr int kSharingRows = kRowsPerScale<Format>;

 public:
  __device__ ScaleWindows(const ExpertCall& call, int warp) : call_(call), buffer_(2 * warp) {}

  __device__ void request(const UnitPlace& first) const {
    if constexpr (kSharingRows > 0) {
      const int rows = min(kWindowRows<Format>, first.end_row - first.row);
      window(first).request(call_.sides, rows, pinned(lane_id()), kWarpSize);
    }
  }

  // Turns to the window that was requested last, which starts at `first`, and requests the one at `next`.
  __device__ typename Format::ScaleRows turn(const UnitPlace& first, const UnitPlace& next) {
    if constexpr (kSharingRows == 0) return {};
    // A window lands with the unit that is a whole ring after the start of the window before.
    if (call_.has_short_windows) wait_for_copies<0>();
    const typename Format::ScaleRows rows(call_.sides, window(first), 0);
    buffer_ ^= 1;
    __syncwarp();
    request(next);
    return rows;
  }

 private:
  __device__ ScaleWindow window(const UnitPlace& first) const {
    return {shared_address(dynamic_shared()) + call_.scales_offset + buffer_ * call_.window_bytes,
            kWindowRows<Format>, first.batch, first.row / max(1, kSharingRows),
            first.chunk * Format::kInputs};
  }

  const ExpertCall& call_;
  int buffer_;
};

}  // namespace decodeops::gemv
