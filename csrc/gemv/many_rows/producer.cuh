// The producer warpgroup of the many-rows mainloop. One of its warps copies tiles of weights with TMA, one
// tiles of x, and two windows of scales.
#pragma once

#include "device/warpgroup.cuh"
#include "gemv/many_rows/block.cuh"

namespace decodeops::gemv {

template <class Format>
class Producer : ManyRowsBlock {
  static constexpr bool kHasGroups = Format::Scales::kKind == ScaleKind::groups;
  static constexpr int kXSlabs = sizeof(typename Format::Operand), kRowBytes = kTileRowBytes<Format>;

 public:
  using ManyRowsBlock::ManyRowsBlock;

  __device__ void run(int warp) {
    warp == 0 ? copy_weights() : warp == 1 ? copy_x() : copy_scales();
    if (scheduler_.has_split_tile()) sync_cluster();  // The one in the consumers' fix-up
  }

 private:
  // Memory serves requests roughly in order. So only a few go out before the first stage has landed, or its x
  // and its scales would wait behind a ring full of weights.
  __device__ void copy_weights() {
    const Pipeline<kMaxStages> first = tiles_;
    int asked = 0;
    prefetch_descriptor(call_.weight_tiles);
    scheduler_.for_each_tile(
        [&](const Tile&) { meet_block(); },
        [&](const Tile& tile) {
          if (!call_.has(kConstantWeights)) wait_for_prior_kernels();
#pragma unroll 1
          for (int k_tile = tile.first_k_tile; k_tile < tile.end_k_tile; ++k_tile) {
            if (asked <= call_.head_start && asked++ == call_.head_start) first.wait_until_full();
            tiles_.produce([&](int stage, Barrier& full) {
#pragma unroll 1
              for (int stack = 0; stack <= call_.stack_shift; ++stack) {
                const TileOrigin origin = {k_tile * Format::kBytes,
                                           int(call_.matrix_row(tile.first_row + stack)), tile.matrix};
                copy_tiles<kRowBytes, Format::kBytes / kRowBytes>(
                    stage_address(stage) + call_.x_tile_bytes + stack * stack_tile_rows() * Format::kBytes,
                    stack_tile_rows() * kRowBytes, call_.weight_tiles, origin, full, tile.reads_weights_once);
              }
            });
          }
        });
  }

  __device__ void copy_x() {
    if (!call_.has(kExperts)) prefetch_descriptor(call_.x_tiles);
    scheduler_.for_each_tile(
        [&](const Tile&) { meet_block(); },
        [&](const Tile& tile) {
          wait_for_prior_kernels();
          if (scheduler_.experts) find_x_rows(tile);
#pragma unroll 1
          for (int k_tile = tile.first_k_tile; k_tile < tile.end_k_tile; ++k_tile) {
            tiles_.produce([&](int stage, Barrier& full) {
              if (scheduler_.experts) return gather_x(tile, k_tile, stage_address(stage), full);
              const TileOrigin origin = {k_tile * kXSlabs * 128, tile.first_column, tile.x_matrix};
              scheduler_.x_sharers > 1
                  ? multicast_tiles<128, kXSlabs>(stage_address(stage), tile.width * 128, call_.x_tiles,
                                                  origin, full, blockIdx.y)
                  : copy_tiles<128, kXSlabs>(stage_address(stage), tile.width * 128, call_.x_tiles, origin,
                                             full, false);
            });
          }
        });
  }

  __device__ void copy_scales() {
    bool is_first = true;
    scheduler_.for_each_tile([&](const Tile& tile) { prefetch_weights(tile), meet_block(); },
                             [&](const Tile& tile) {
                               if (!has_windows<Format>()) return;
                               wait_for_prior_kernels();
                               for_each_window(tile, [&](const Window& window) {
                                 windows_.produce([&](int, Barrier& full) {
                                   request_window(window, is_first);
                                   arrive_after_copies(full);
                                   full.arrive();  // For its plain stores
                                 });
                                 is_first = false;
                               });
                             });
  }

  // Keeps memory busy until then. A prefetch to L2 is allowed before the kernels ahead have ended.
  __device__ void prefetch_weights(const Tile& tile) const {
    const int thread = threadIdx.x % kScaleThreads, byte = tile.first_k_tile * Format::kBytes;
    const auto prefetch_rows = [&](const auto* line, int64_t row_stride) {
#pragma unroll
      for (int row = 0; row < 4 * kScaleThreads;
           row += kScaleThreads, line += (kScaleThreads >> call_.stack_shift) * row_stride) {
        if (row + thread < tile.rows) prefetch_line(line);
      }
    };
    prefetch_rows(&element_at(call_.weight, tile.matrix, call_.matrix_row(tile.first_row + thread)) + byte,
                  call_.weight.stride[1]);
    if constexpr (kHasGroups)
      prefetch_rows(GroupWindow::first_entry(call_, {0, tile, tile.first_k_tile, 0}, call_.scales, thread),
                    call_.scales.row_stride);
  }

  __device__ void request_window(const Window& window, bool is_first) const {
    const int thread = thread_afresh() % kScaleThreads;
    if constexpr (kHasGroups) {
      if (!is_first) GroupWindow::request(call_, window, 0, window.item.rows, thread, kScaleThreads);
    } else {
      const int k_tile = window.first_k_tile + thread % kBlockWindowKTiles,
                first = thread / kBlockWindowKTiles;
      constexpr int kStep = kScaleThreads / kBlockWindowKTiles;
      if (k_tile >= window.end_k_tile) return;
#pragma unroll 1
      for (int i = first; i < scheduler_.tile_rows / 8; i += kStep)
        BlockScales::request_block(call_, window, k_tile, i / 2 * kWarpRows, i % 2);
#pragma unroll 2
      for (int column = first; column < window.item.columns && call_.has(kXGroupScales); column += kStep)
        BlockScales::request_column(call_, window, k_tile, column, x_row(window.item.first_column + column));
    }
  }

  __device__ void find_x_rows(const Tile& tile) const {
    __syncwarp();
#pragma unroll 2
    for (int column = lane_id(); column < tile.columns; column += kWarpSize)
      shared_.x_rows[column] = static_cast<const char*>(call_.x.data) +
                               x_row(tile.first_column + column) * call_.x.stride[1] * kXSlabs;
    __syncwarp();
  }

  // Four lanes take a column. Those that the tile lacks stay as they are: they reach only spare sums.
  __device__ void gather_x(const Tile& tile, int k_tile, SharedAddress stage, Barrier& landed) const {
    constexpr int kAtOnce = 2;
    const uint32_t lane = thread_afresh() % kWarpSize;
    const int byte = k_tile * kXSlabs * 128 + lane % 4 * 16, left = call_.x_length * kXSlabs - byte;
    SharedAddress to = stage + Slab::offset(lane / 4, lane % 4);
#pragma unroll 1
    for (int column = lane / 4; column < tile.columns; column += 8 * kAtOnce, to += 8 * kAtOnce * 128) {
      const char* from[kAtOnce];
      for (int i = 0; i < kAtOnce; ++i) from[i] = shared_.x_rows[column + 8 * i] + byte;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
#pragma unroll
        for (int j = 0; j < 2 * kXSlabs && column + 8 * i < tile.columns; ++j)
          copy_async<16>(Slab::skip_chunks(to, j % 2 * 4) + (8 * i + j / 2 * tile.width) * 128,
                         from[i] + 64 * j, 64 * j < left);
      }
    }
    arrive_after_copies(landed);
  }
};

}  // namespace decodeops::gemv
