// What the strip kernel knows of a call.
#pragma once

#include "gemv/kernels.h"
#include "gemv/units.cuh"

namespace decodeops::gemv {

constexpr int kMostPanelTiles = 4, kMostPanelRows = kMostPanelTiles * kUnitRows;
constexpr int kStripXUnitBytes = kUnitBytes + 128;  // A unit of x brings its scales

constexpr int kMostStripWarps = 16;  // On a multiprocessor, for want of registers

// A warp keeps as many tiles in flight whatever its panel's height.
constexpr int strip_stages(int most_tiles) { return kMostPanelTiles / most_tiles; }

// A team of warps takes a panel of weight rows, which is cut into tiles of 16 rows and strips of 128 inputs.
// The team's members take turns at the strips. Teams share a block, and nothing else.
struct StripCall : Problem {
  int panel_rows = 0;
  int teams = 0;
  Divisor members;
  int strip_step = 0;     // The bytes from one of a warp's strips to the next
  int prefetch_rows = 0;  // Of a warp's first strip

  Divisor tile_quads;         // A tile's sums, in fours
  bool writes_quads = false;  // Four 16-bit outputs at once, without a fusion

  // Shared memory holds each warp's ring, whose place its sums take at the end, and then the affine maps.
  int stage_bytes = 0, ring_bytes = 0, affine_offset = 0;

  __device__ SharedAddress ring(int warp) const {
    return shared_address(dynamic_shared()) + warp * ring_bytes;
  }
};

// A team's share of the work.
struct Panel {
  int batch;
  int first_row, rows;  // Of the weights. The last block's teams may have none
};

// Rows are dealt to a unit so that each lane's four sums are of neighbouring outputs. This is the lane's
// upper row of the unit, and its lower one is two further on.
__device__ inline int dealt_row() { return quad_id() / 2 * 4 + quad_id() % 2; }

}  // namespace decodeops::gemv
