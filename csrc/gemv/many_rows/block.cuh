// What the warps of a many-rows block share: the call, the layout of shared memory, and the two pipelines.
#pragma once

#include "device/pipeline.cuh"
#include "device/tile_copy.cuh"
#include "gemv/many_rows/plan.cuh"

namespace decodeops::gemv {

constexpr int kScaleThreads = 2 * kWarpSize;

struct MainloopCall : TileCall {
  TensorMap weight_tiles = {}, x_tiles = {};
};

struct alignas(1024) MainloopShared {
  PipelineBarriers<kMaxStages> tiles;
  PipelineBarriers<kMaxWindows> windows;
  const char* x_rows[kWideColumns];  // Of an expert's tile
};
static_assert(sizeof(MainloopShared) == kHeaderBytes);

// Of a row of weights in shared memory. A k-tile of 16-bit weights is two tiles there.
template <class Format>
constexpr int kTileRowBytes = Format::kBytes < 128 ? Format::kBytes : 128;

class ManyRowsBlock {
 public:
  __device__ ManyRowsBlock(const MainloopCall& call, MainloopShared& shared)
      : call_(call),
        scheduler_(call.scheduler),
        shared_(shared),
        first_stage_(shared_address(&shared + 1)),
        tiles_(shared.tiles, call.stages),
        windows_(shared.windows, call.windows) {}

 protected:
  template <class Format>
  __device__ bool has_windows() const {
    return Format::Scales::kKind == ScaleKind::groups ||
           (Format::Scales::kKind == ScaleKind::blocks && call_.has(kBlockScales));
  }

  __device__ SharedAddress stage_address(int stage) const { return first_stage_ + stage * call_.stage_bytes; }

  // A stage has a tile's gates and then its ups, if they are stacked.
  __device__ int stack_tile_rows() const { return scheduler_.tile_rows >> call_.stack_shift; }

  __device__ int x_row(int column) const {
    return call_.has(kExperts) ? call_.pairs_per_x_row.divide(call_.sorted_pairs[column]) : column;
  }

  // Every warp comes here once, after which the barriers are ready.
  __device__ void meet_block() const { scheduler_.x_sharers > 1 ? sync_cluster() : sync_warps(); }

  template <class Visit>
  __device__ void for_each_window(const Tile& tile, Visit visit) const {
#pragma unroll 1
    for (int first = tile.first_k_tile; first < tile.end_k_tile; first += call_.window_k_tiles) {
      visit(Window{stage_address(call_.stages) + windows_.stage() * call_.window_bytes, tile, first,
                   uniform_min(tile.end_k_tile, first + call_.window_k_tiles)});
    }
  }

  const MainloopCall& call_;
  const Scheduler& scheduler_;
  MainloopShared& shared_;
  const SharedAddress first_stage_;
  Pipeline<kMaxStages> tiles_;
  Pipeline<kMaxWindows> windows_;
};

}  // namespace decodeops::gemv
