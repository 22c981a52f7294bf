// What the many-rows mainloop knows of a call, and where a thread's weight rows are.
#pragma once

#include "device/warp.cuh"
#include "gemv/many_rows/scheduler.cuh"
#include "gemv/scales.cuh"

namespace decodeops::gemv {

constexpr int kWarpRows = 16, kWarpgroupRows = 64, kWarpgroupThreads = 128;
constexpr int kMaxConsumers = 3;  // Warpgroups
constexpr int kMaxStages = 16, kMaxWindows = 3;
constexpr int kBarrierBytes = 1024;  // They come first in shared memory, and keep the stages aligned

// A rough time of one consumer's k-tile on an H200, in nanoseconds: so much, and so much for each column.
struct TileCost {
  float fixed, by_column;
};

struct TileCall : Problem {
  Scheduler scheduler;
  int stages = 0, stage_bytes = 0;
  // Scales have a pipeline of their own, whose stages, the windows, each serve several k-tiles.
  int windows = 0, window_k_tiles = 0, window_bytes = 0;
  int head_start = 0;  // The k-tiles of weights that are asked for before the first has landed
  // The kernel before writes only x and its scales, and has waited for whatever wrote the other inputs.
  bool follows_packing = false;

  float output_scale = 1;
  // An fp32 row of x is three terms, which get four columns so that they stay within two lanes.
  int columns_per_row_log2 = 0;
  bool scales_rows = false;  // The epilogue applies x's scales

  const int* pairs = nullptr;            // With experts, the row of `out` for each column
  Strided<const float, 1> input_scales;  // With experts; optional

  SideArrays sides;
};

// A weight row of a tile. Where gates and ups are stacked, a tile has a part from each stack.
struct TileRow {
  int part, row;

  __device__ int in_tile(const Scheduler& scheduler) const { return part * scheduler.part_rows + row; }
  __device__ int in_matrix(const Scheduler& scheduler, const WorkItem& item) const {
    return part * scheduler.stack_rows + item.first_row + row;
  }
};

// The row that a quad has as the MMA's upper (0) or lower (1) one. So that a thread ends with a gate and its
// up, or with two outputs for one store, they are neighbours or come from the two stacks. Half of the quads
// have neighbours the other way round, which keeps loads free of bank conflicts.
__device__ inline TileRow row_of_quad(const Scheduler& scheduler, int warp, int quad, int half) {
  if (scheduler.is_stacked) return {half, warp * kWarpRows / 2 + quad};
  return {0, warp * kWarpRows + 2 * quad + ((quad ^ quad >> 2 ^ half) & 1)};
}

}  // namespace decodeops::gemv
