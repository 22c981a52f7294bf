// What the warps of a many-rows block share: the call, the layout of shared memory, and the pipelines.
#pragma once

#include "device/pipeline.cuh"
#include "device/tile_copy.cuh"
#include "device/warpgroup.cuh"
#include "gemv/many_rows/plan.cuh"

namespace decodeops::gemv {

constexpr int kScaleThreads = 2 * kWarpSize;

struct MainloopCall : TileCall {
  TensorMap weight_tiles = {}, x_tiles = {};
};

// What the epilogue needs to know of a tile. The rows are in the order that they have in a stage.
struct alignas(16) TileFacts {
  Affine affines[kMostConsumers * kWarpgroupRows];
  float x_scales[kMostSwappedColumns];
  char* outputs[kMostSwappedColumns];  // Where each column's start
};

struct alignas(1024) MainloopShared {
  PipelineBarriers<kMaxStages> tiles;
  PipelineBarriers<kMaxWindows> windows;
  PipelineBarriers<2> facts_ready;
  TileFacts facts[2];
  Barrier parts_landed[kMostConsumers];
  const char* x_rows[kWideColumns];  // Of an expert's tile
};
static_assert(sizeof(MainloopShared) == kHeaderBytes);

// Of a row of weights in shared memory. A k-tile of 16-bit weights is two tiles there.
template <class Format>
constexpr int kTileRowBytes = Format::kBytes < 128 ? Format::kBytes : 128;

class ManyRowsBlock {
 public:
  __device__ ManyRowsBlock(const MainloopCall& call, MainloopShared& shared, bool has_experts,
                           int consumer = 0, bool is_sliced = false)
      : call_(call),
        scheduler_(call.scheduler),
        has_experts_(has_experts),
        slices_(is_sliced ? scheduler_.slices : 1),
        slice_(consumer & (slices_ - 1)),
        shared_(shared),
        first_stage_(shared_address(&shared + 1)),
        tiles_(shared.tiles, call.stages, slice_, slices_),
        windows_(shared.windows, call.windows),
        facts_(shared.facts_ready, 2) {}

 protected:
  template <class Format>
  __device__ bool has_windows() const {
    return Format::Scales::kKind == ScaleKind::groups ||
           (Format::Scales::kKind == ScaleKind::blocks && call_.has(kBlockScales));
  }

  __device__ bool shares_weights() const { return !has_experts_ && scheduler_.sharers > 1; }

  __device__ SharedAddress stage_address(int stage) const { return first_stage_ + stage * call_.stage_bytes; }

  __device__ int x_row(int column) const {
    return has_experts_ ? call_.pairs_per_x_row.divide(call_.sorted_pairs[column]) : column;
  }

  __device__ uint32_t out_row(int column) const {
    return has_experts_ ? call_.sorted_pairs[column] : column >> call_.terms_log2;
  }

  static constexpr int kBarriersReady = 6;  // The id of a barrier, at which the producer waits for them

  __device__ Window window_from(const Tile& tile, int first_k_tile) const {
    return {stage_address(call_.stages) + windows_.stage() * call_.window_bytes, tile, first_k_tile,
            uniform_min(tile.end_k_tile, first_k_tile + call_.window_k_tiles)};
  }

  template <class Visit>
  __device__ void for_each_window(const Tile& tile, Visit visit) const {
#pragma unroll 1
    for (int first = tile.first_k_tile; first < tile.end_k_tile; first += call_.window_k_tiles)
      visit(window_from(tile, first));
  }

  // By whole warps.
  template <class Format>
  __device__ void request_window(const Window& window, uint32_t thread, int threads) const {
    if constexpr (Format::Scales::kKind == ScaleKind::groups) {
      GroupWindow::request(call_, window, 0, window.item.rows, thread, threads, Format::kMayHaveZeros);
    } else {
      const int k_tile = window.first_k_tile + thread % kBlockWindowKTiles,
                first = thread / kBlockWindowKTiles, step = threads / kBlockWindowKTiles;
      if (k_tile >= window.end_k_tile) return;
#pragma unroll 1
      for (int i = first; i < scheduler_.tile_rows / 8; i += step)
        BlockScales::request_block(call_, window, k_tile, i / 2 * kWarpRows, i % 2);
      if (!call_.has(kXGroupScales)) return;
      if (!has_experts_) return BlockScales::request_columns(call_, window, k_tile, first, step);
#pragma unroll 2
      for (int column = first; column < window.item.columns; column += step)
        BlockScales::request_column(call_, window, k_tile, column, x_row(window.item.first_column + column));
    }
  }

  const MainloopCall& call_;
  const Scheduler& scheduler_;
  const bool has_experts_;  // Known when compiling
  const int slices_, slice_;
  MainloopShared& shared_;
  const SharedAddress first_stage_;
  Pipeline<kMaxStages> tiles_;
  Pipeline<kMaxWindows> windows_;
  Pipeline<2> facts_;
};

}  // namespace decodeops::gemv
