// How a matrix is dealt out. A thread takes the same octet of a few neighbouring rows, so that it has
// several loads in flight, and a warp takes 32 neighbouring octets: 128 bytes of codes.
#pragma once

#include "core/dispatch.h"
#include "device/launch.cuh"
#include "device/memory.cuh"
#include "device/warp.cuh"

namespace decodeops::quantize {

constexpr int kThreads = 256;
constexpr int kThreadRows = 4;
constexpr int kBlockRows = kThreads / kWarpSize * kThreadRows;

// A thread that overhangs the matrix loads the nearest octet inside it, which keeps its loads free of
// branches, and stores nothing.
struct Strip {
  int octet, first_row;
  int live_rows;  // At most 0 outside the matrix
  int last_row;   // Of the matrix

  __device__ int row(int i) const { return first_row + min(i, last_row - first_row); }
};

// The grid is [tile, matrix].
class Tiling {
 public:
  Tiling(int rows, int columns) : rows_(rows), octets_(columns / 8), across_(ceil_div(octets_, kWarpSize)) {}

  LaunchShape shape(int matrices = 1) const {
    const int64_t tiles = ceil_div<int64_t>(rows_, kBlockRows) * across_.value;
    return {dim3(static_cast<uint32_t>(tiles), matrices), kThreads};
  }

  __device__ Strip strip() const {
    const int down = across_.divide(blockIdx.x);
    const int octet = (blockIdx.x - down * across_.value) * kWarpSize + lane_id();
    const int first_row = down * kBlockRows + threadIdx.x / kWarpSize * kThreadRows;
    return {min(octet, octets_ - 1), first_row, octet < octets_ ? rows_ - first_row : 0, rows_ - 1};
  }

 private:
  int rows_, octets_;
  Divisor across_;
};

}  // namespace decodeops::quantize
