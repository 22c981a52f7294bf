// Keeps memory busy while a block waits for its x, and so cannot yet refill its rings.
#pragma once

#include "gemv/experts/call.cuh"
#include "gemv/stream.cuh"

namespace decodeops::gemv {

// Brings to L2 the `turns` units of a warp's first tile that follow the `stages` in its ring.
__device__ inline void prefetch_past_ring(const RoutedCall& call, const UnitPlace& first, int stages,
                                          int turns) {
  const int lane = pinned(lane_id()), row = first.row + lane % kUnitRows;
  if (first.batch < 0 || row >= first.end_row) return;
#pragma unroll 1
  for (int turn = lane / kUnitRows; turn < turns; turn += kWarpSize / kUnitRows) {
    const int byte = (first.chunk + (stages + turn) * call.splits) * kUnitRowBytes;
    if (byte < call.row_bytes) prefetch_line(&element_at(call.weight, first.batch, row) + byte);
  }
}

}  // namespace decodeops::gemv
