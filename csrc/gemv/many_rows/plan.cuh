// The tiles of a product with many rows, and the layout of shared memory for them.
#pragma once

#include "gemv/epilogue.cuh"
#include "gemv/first_lines.cuh"
#include "gemv/launchers.cuh"
#include "gemv/many_rows/scheduler.cuh"

namespace decodeops::gemv {

constexpr int kWarpgroupRows = 64, kWarpgroupThreads = 128;
constexpr int kMaxStages = 16, kMaxWindows = 8, kMostConsumers = 4;
constexpr int kBlockWindowKTiles = 16;

// Accumulators share the registers. So there are two kernels for a format: one for four consumers with narrow
// tiles, and one for three with wide ones. Each has four widths, which it chooses between tile by tile.
constexpr int kNarrowColumns = 64, kWideColumns = 128;
// A dense product needs no wide tile that a narrow one could hold, so its widths are closer together.
constexpr int width_step(int most_columns, bool has_experts) { return has_experts ? most_columns / 4 : 16; }
constexpr int most_consumers(int most_columns, bool is_hopper) {
  return is_hopper && most_columns == kNarrowColumns ? 4 : 3;
}

// Such a consumer starts its next k-tile before it releases the last, so that the tensor cores never drain.
// Its slices get every stage that fits, even an odd one.
constexpr bool holds_stages(bool is_chained, int most_columns) {
  return is_chained && most_columns == kWideColumns;
}

// FP8 has a third, in which x is the MMA's A operand. A thread then needs the scales of only two rows of x.
constexpr int kLeastSwappedRows = 64, kMostSwappedColumns = 192;

// The fix-up and the epilogue take a consumer's sums in chunks of so many of the MMA's columns.
constexpr int kChunkWidth = 16, kPartBytes = kWarpgroupRows * kChunkWidth * sizeof(float);
constexpr int kStagedBytes = kWarpgroupRows * kWarpgroupRows * sizeof(uint16_t);

// Shared memory starts with a MainloopShared. The stages follow, each a tile of x and then one of weights,
// then the windows of scales, and last each consumer's staged outputs.
constexpr int kHeaderBytes = 10 * 1024;

struct TileCall : Call {
  int stages = 0, stage_bytes = 0, x_tile_bytes = 0;
  // Scales have a pipeline of their own, whose stages, the windows, each serve several k-tiles.
  int windows = 0, window_k_tiles = 0, window_bytes = 0;
  int consumer_warps = 0;
  int full_arrivals = 0, empty_arrivals = 0;  // At a stage's barriers
  int head_start = 0;        // The k-tiles of weights that are asked for before the first has landed
  int parts_bytes = 0;       // What a consumer needs for the fix-up
  int slice_bytes = 0;       // Of those, for its slice. The other blocks' parts follow
  int consumers_offset = 0;  // From the first stage
  Scheduler scheduler = {};
  FirstLines first_lines = {};
};

struct TileShape {
  int rows = 0, columns = 0;
  int slices = 1, splits = 1;
  int sharers = 1;  // Of the weights
  bool is_swapped = false;

  // Of the MMA's columns: so many here, and so many at most in the kernel.
  int width() const { return is_swapped ? rows : columns; }
  int most_width() const { return columns <= kNarrowColumns && !is_swapped ? kNarrowColumns : kWideColumns; }

  int consumers() const { return ceil_div(is_swapped ? columns : rows, kWarpgroupRows) * slices; }
};

inline int columns_of(const Call& call) {
  return call.has_experts() ? call.pairs() : call.m << call.terms_log2;
}

// How a grid gets through so many tiles. The two of a cluster that shares weights count as one.
struct Waves {
  int64_t whole_tiles = 0;
  int64_t clusters = 0;  // Or 0, if they would leave some tile undone or some block without work
};

Waves plan_waves(const Call& call, const TileShape& shape, int64_t tiles, const DeviceFacts& device);

TileShape choose_tiles(const TileCall& call, const FormatFacts& format, const DeviceFacts& device);

// Sets the call's scheduler and pipelines. A shape that does not fit gets no threads.
LaunchShape lay_out(TileCall& call, const FormatFacts& format, const TileShape& shape,
                    const DeviceFacts& device);

// Launches the sorting of the pairs by expert into `scratch`, and points the call at the result.
void sort_pairs(TileCall& call, int clusters, char* scratch, const Gpu& gpu);

}  // namespace decodeops::gemv
