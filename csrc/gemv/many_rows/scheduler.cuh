// Which tiles a block of the many-rows mainloop takes: dense, split along K, or grouped by expert.
//
// The weights are the MMA's A operand, so a tile's rows are rows of the weight, and its columns rows of x.
#pragma once

#include "device/memory.cuh"
#include "device/warp.cuh"

namespace decodeops::gemv {

constexpr int kTileInputs = 128;  // In a k-tile

// Some of the rows of x that chose one expert.
struct alignas(8) ExpertTile {
  int first_column;
  int16_t expert;
  uint8_t columns;
  bool is_alone;  // The expert has no other tile
};

struct ExpertTiles {
  int count;
  ExpertTile tiles[1];  // And so on
};

// Some k-tiles of one output tile.
struct WorkItem {
  int matrix, first_row;
  int x_matrix, first_column, end_column;
  int first_k_tile, end_k_tile;
  bool is_split;
  bool reads_weights_once;  // No other tile has the same ones
};

// The grid is [cluster, split]. Its blocks take turns at the whole tiles. Each cluster then takes one of the
// tiles that would leave the last wave part empty, and its blocks share that tile's K.
struct Scheduler {
  int tile_rows = 0, tile_columns = 0;
  bool is_stacked = false;
  int part_rows = 0, stack_rows = 0;  // Half of a tile's and of a matrix's rows if it is, and otherwise all
  // The tiles share the columns evenly, and copy no more than theirs: TMA is slow to fill missing rows of x.
  int columns = 0, column_step = 0;
  Divisor column_tiles, row_tiles;
  int k_tiles = 0, splits = 1, split_k_tiles = 0;
  int whole_tiles = 0, tiles = 0;
  const ExpertTiles* experts = nullptr;  // Written by the kernel before, in place of the column tiles

  // By a whole warp.
  template <class Visit>
  __device__ void for_each_item(Visit visit) const {
    const int end = experts ? from_lane(experts->count, 0) * row_tiles.value : whole_tiles;
    const int split_tile = whole_tiles + blockIdx.x;
#pragma unroll 1
    for (int tile = blockIdx.x * splits + blockIdx.y;; tile += gridDim.x * splits) {
      const bool is_split = tile >= end;
      if (is_split && !has_split_tile()) return;
      WorkItem item = experts ? expert_tile(tile) : dense_tile(is_split ? split_tile : tile);
      item.is_split = is_split;
      item.first_k_tile = is_split ? blockIdx.y * split_k_tiles : 0;
      item.end_k_tile = is_split ? min(k_tiles, item.first_k_tile + split_k_tiles) : k_tiles;
      visit(item);
      if (is_split) return;
    }
  }

  __device__ bool has_split_tile() const { return whole_tiles + static_cast<int>(blockIdx.x) < tiles; }

 private:
  // Columns vary fastest, so that blocks that share weights run together.
  __device__ WorkItem dense_tile(int tile) const {
    const int row_tile = column_tiles.divide(tile), matrix = row_tiles.divide(row_tile);
    WorkItem item = {};
    item.matrix = item.x_matrix = matrix;
    item.first_row = (row_tile - matrix * row_tiles.value) * part_rows;
    item.first_column = (tile - row_tile * column_tiles.value) * column_step;
    item.end_column = min(columns, item.first_column + column_step);
    item.reads_weights_once = column_tiles.value == 1;
    return item;
  }

  __device__ WorkItem expert_tile(int tile) const {
    const int index = row_tiles.divide(tile);
    const auto entry = bits_as<ExpertTile>(from_lane(at<uint64_t>(experts->tiles + index), 0));
    WorkItem item = {};
    item.matrix = entry.expert;
    item.first_row = (tile - index * row_tiles.value) * part_rows;
    item.first_column = entry.first_column;
    item.end_column = entry.first_column + entry.columns;
    item.reads_weights_once = entry.is_alone;
    return item;
  }
};

}  // namespace decodeops::gemv
