// Chooses the tiles and splits of a product with many rows, and lays out shared memory for them.
#pragma once

#include "gemv/epilogue.cuh"
#include "gemv/launchers.cuh"
#include "gemv/many_rows/scheduler.cuh"

namespace decodeops::gemv {

constexpr int kWarpgroupRows = 64, kWarpgroupThreads = 128;
constexpr int kMaxStages = 16, kMaxWindows = 8;
constexpr int kBlockWindowKTiles = 8;

// Accumulators share the registers. So there are two kernels for a format: one for four consumers with narrow
// tiles, and one for three with wide ones. Each has four widths, which it chooses between tile by tile.
constexpr int kNarrowColumns = 64, kWideColumns = 128, kWidths = 4;
constexpr int most_consumers(int most_columns, bool is_hopper) {
  return is_hopper && most_columns == kNarrowColumns ? 4 : 3;
}

// Two blocks gain nothing by sharing a narrower tile of x.
constexpr int kLeastSharedColumns = 48;

// A consumer's sums pass through shared memory, so many columns at a time.
constexpr int kStagedColumns = 16, kStagedColumnBytes = kWarpgroupRows * sizeof(float);

struct alignas(8) ColumnFacts {
  int out_row;
  float x_scale;
};

struct alignas(kStagedColumnBytes) ConsumerShared {
  char sums[kStagedColumns][kStagedColumnBytes];
  Affine affines[4][kWarpgroupRows / 8]
                [2];  // In pairs, so that the threads of a column read neighbouring ones
  ColumnFacts columns[kWideColumns];
};

// Shared memory starts with so much for barriers and pointers. The stages follow, each a tile of x and then
// one of weights, then the windows of scales, and last the consumers' own.
constexpr int kHeaderBytes = 2048;

struct TileCall : Call {
  Scheduler scheduler = {};
  int stages = 0, stage_bytes = 0, x_tile_bytes = 0;
  // Scales have a pipeline of their own, whose stages, the windows, each serve several k-tiles.
  int windows = 0, window_k_tiles = 0, window_bytes = 0;
  int head_start = 0;        // The k-tiles of weights that are asked for before the first has landed
  int consumers_offset = 0;  // From the first stage
};

struct TileShape {
  int rows = 0, columns = 0;
  int splits = 1, x_sharers = 1;
};

TileShape choose_tiles(const TileCall& call, const FormatFacts& format, const DeviceFacts& device);

// Sets the call's scheduler and pipelines. A shape that does not fit gets no threads.
LaunchShape lay_out(TileCall& call, const FormatFacts& format, const TileShape& shape,
                    const DeviceFacts& device);

// Launches the sorting of the pairs by expert into `scratch`, and points the call at the result.
void sort_pairs(TileCall& call, char* scratch, const Gpu& gpu);

}  // namespace decodeops::gemv
