// Which tiles a block of the many-rows mainloop takes: dense, split along K, or grouped by expert.
#pragma once

#include "gemv/call.cuh"

namespace decodeops::gemv {

// Uniform registers have no minimum, so min() would move its result to one of each thread's.
__device__ inline int uniform_min(int a, int b) { return b + ((a - b) & (a - b) >> 31); }

// Some of the sorted pairs that chose one expert. ptxas keeps fields of one word in uniform registers.
struct ExpertTile {
  uint64_t columns : 8, expert : 11, first_column : 25;
  uint64_t is_alone : 1;  // The expert has no other tile
};

// The tiles after the whole ones are split.
struct alignas(8) TileCounts {
  int whole, all;
};

struct ExpertTiles {
  TileCounts counts;
  ExpertTile tiles[1];  // And so on
};

struct Tile : WorkItem {
  int width;  // Its columns, rounded up to what the MMAs take
  bool is_first, is_split;
  bool reads_weights_once;  // No other tile has the same ones
};

// The grid is [cluster, block of the cluster], and takes turns at the whole tiles. A cluster has one of two
// uses. Its blocks may split the K of one of the tiles that would leave the last wave part empty, after their
// whole ones. Or its two blocks take tiles of the same rows, and each fetches half of the weights for both.
struct Scheduler {
  int tile_rows = 0, tile_columns = 0, width_step = 0, least_width = 0;
  // The tiles share the columns evenly, and copy no more than theirs: TMA is slow to fill missing rows of x.
  int rows = 0, columns = 0, column_step = 0;
  int k_tiles = 0, split_k_tiles = 0;
  int slices = 1;  // So many consumers, 1, 2 or 4, take turns at the k-tiles. A block then has only one tile
  int sharers = 1;
  Divisor splits, column_tiles, row_tiles;
  TileCounts counts = {};  // Here and in `column_tiles`, the two tiles of a sharing cluster count as one
  const ExpertTiles* experts = nullptr;  // Written by the kernel before, in place of those two

  // By a whole warp. With experts it waits for the kernels before. Returns whether the last tile was split.
  template <class Visit>
  __device__ bool for_each_tile(bool has_experts, Visit visit) const {
    TileCounts own = counts;
    if (has_experts)
      wait_for_prior_kernels(), own = bits_as<TileCounts>(from_lane(at<uint64_t>(&experts->counts), 0));
    const int step = gridDim.x * splits.value, split_tile = own.whole + blockIdx.x;
#pragma unroll 1
    for (int turn = blockIdx.x * splits.value + split(); turn < own.whole || split_tile < own.all;
         turn += step) {
      const bool is_split = turn >= own.whole;
      const int index = is_split ? split_tile : turn;
      Tile tile = has_experts ? expert_tile(index) : dense_tile(index);
      tile.rows = uniform_min(tile_rows, rows - tile.first_row);
      tile.first_k_tile = is_split ? split() * split_k_tiles : 0;
      tile.end_k_tile = is_split ? uniform_min(k_tiles, tile.first_k_tile + split_k_tiles) : k_tiles;
      tile.is_first = turn < step, tile.is_split = is_split;
      visit(tile);
      if (is_split) return true;
    }
    return false;
  }

 private:
  __device__ int split() const { return splits.value > 1 ? blockIdx.y : 0; }

  // Columns vary fastest, so that blocks that share weights run together.
  __device__ Tile dense_tile(int index) const {
    const int row_tile = column_tiles.divide(index), matrix = row_tiles.divide(row_tile);
    Tile tile = {};
    tile.matrix = tile.x_matrix = matrix;
    tile.first_row = (row_tile - matrix * row_tiles.value) * tile_rows;
    tile.first_column =
        ((index - row_tile * column_tiles.value) * sharers + (blockIdx.y & (sharers - 1))) * column_step;
    tile.columns = uniform_min(column_step, columns - tile.first_column);
    tile.width = column_step <= least_width ? least_width : tile_columns;
    tile.reads_weights_once = column_tiles.value == 1;
    return tile;
  }

  __device__ Tile expert_tile(int index) const {
    const int place = row_tiles.divide(index);
    const auto entry = bits_as<ExpertTile>(from_lane(at<uint64_t>(experts->tiles + place), 0));
    Tile tile = {};
    tile.matrix = entry.expert;
    tile.first_row = (index - place * row_tiles.value) * tile_rows;
    tile.first_column = entry.first_column, tile.columns = entry.columns;
    tile.width = tile.columns <= least_width ? least_width : (tile.columns + width_step - 1) & -width_step;
    tile.reads_weights_once = entry.is_alone;
    return tile;
  }
};

}  // namespace decodeops::gemv
