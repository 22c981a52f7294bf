// The producer warpgroup of the many-rows mainloop. One of its warps copies tiles of weights with TMA, one
// tiles of x, and two windows of scales and the facts for the epilogue.
#pragma once

#include "gemv/many_rows/block.cuh"

namespace decodeops::gemv {

template <class Format>
class Producer : ManyRowsBlock {
  static constexpr int kXSlabs = sizeof(typename Format::Operand), kRowBytes = kTileRowBytes<Format>;

 public:
  using ManyRowsBlock::ManyRowsBlock;

  __device__ void run(int warp) { warp == 0 ? copy_weights() : warp == 1 ? copy_x() : copy_scales(); }

 private:
  // A dense block finds its first tile while the consumers set the barriers up. With experts it may have
  // none.
  template <class Visit>
  __device__ void for_each_tile(Visit visit) const {
    const auto wait_for_barriers = [&] {
      shares_weights() ? meet_cluster() : wait_at_group(kBarriersReady, blockDim.x);
    };
    if (has_experts_) wait_for_barriers();
    const bool has_split = scheduler_.for_each_tile(has_experts_, [&](const Tile& tile) {
      if (tile.is_first && !has_experts_) wait_for_barriers();
      visit(tile);
    });
    if (has_split) meet_cluster();  // The one in the consumers' fix-up
  }

  // Memory serves requests roughly in order. So only a few go out before the first stage has landed, or its x
  // and its scales would wait behind a ring full of weights.
  __device__ void copy_weights() {
    const Pipeline<kMaxStages> first = tiles_;
    int asked = 0;
    prefetch_descriptor(call_.weight_tiles);
    for_each_tile([&](const Tile& tile) {
      if (!call_.has(kConstantWeights)) wait_for_prior_kernels();
      with_tile_copy<kRowBytes, Format::kBytes / kRowBytes, true>(
          call_.weight_tiles, tile.first_row, tile.matrix, scheduler_.tile_rows * kRowBytes,
          eviction_policy(tile.reads_weights_once), [&](auto copy) {
            for_each_stage(tile, [&](int k_tile, SharedAddress stage, Barrier& full) {
              copy(stage + call_.x_tile_bytes, k_tile * Format::kBytes, full);
              if (++asked == call_.head_start) first.wait_until_full();
            });
          });
    });
  }

  __device__ void copy_x() {
    if (!has_experts_) prefetch_descriptor(call_.x_tiles);
    for_each_tile([&](const Tile& tile) {
      wait_for_prior_kernels();
      if (has_experts_) {
        find_x_rows(tile);
        return for_each_stage(tile, [&](int k_tile, SharedAddress stage, Barrier& full) {
          gather_x(tile, k_tile, stage, full);
        });
      }
      with_tile_copy<128, kXSlabs, false>(call_.x_tiles, tile.first_column, tile.x_matrix, tile.width * 128,
                                          eviction_policy(false), [&](auto copy) {
                                            for_each_stage(
                                                tile, [&](int k_tile, SharedAddress stage, Barrier& full) {
                                                  copy(stage, k_tile * kXSlabs * 128, full);
                                                });
                                          });
    });
  }

  template <class Fill>
  __device__ void for_each_stage(const Tile& tile, Fill fill) {
#pragma unroll 1
    for (int k_tile = tile.first_k_tile; k_tile < tile.end_k_tile; ++k_tile)
      tiles_.produce([&](int stage, Barrier& full) { fill(k_tile, stage_address(stage), full); });
  }

  __device__ void copy_scales() {
    int tiles = 0;
    for_each_tile([&](const Tile& tile) {
      wait_for_prior_kernels();
      if (has_windows<Format>()) copy_windows(tile);
      facts_.produce([&](int stage, Barrier& full) {
        find_facts(tile, shared_.facts[stage], ++tiles <= 2);
        arrive_after_both(full);
      });
    });
  }

  // Its copies, and its plain stores.
  __device__ static void arrive_after_both(Barrier& full) { arrive_after_copies(full), full.arrive(); }

  __device__ void copy_windows(const Tile& tile) {
    for_each_window(tile, [&](const Window& window) {
      windows_.produce([&](int, Barrier& full) {
        if (!tile.is_first || window.first_k_tile != tile.first_k_tile)
          request_window<Format>(window, thread_afresh() % kScaleThreads, kScaleThreads);
        arrive_after_both(full);
      });
    });
  }

  __device__ void find_facts(const Tile& tile, TileFacts& facts, bool is_first_use) const {
    const int thread = thread_afresh() % kScaleThreads;
#pragma unroll 1
    for (int i = thread; i < tile.columns; i += kScaleThreads) {
      const int column = tile.first_column + i;
      facts.outputs[i] = static_cast<char*>(call_.epilogue.out.data) +
                         tile.x_matrix * call_.out_matrix_bytes +
                         uint64_t{out_row(column)} * uint32_t(call_.out_row_bytes) +
                         (int64_t{tile.first_row >> call_.gate_shift} << (call_.has(kFp32Out) ? 2 : 1));
      if (call_.has(kXRowScales))
        copy_async<4>(shared_address(facts.x_scales + i),
                      &element_at(call_.x_scales, tile.x_matrix, x_row(column), 0));
      if (!call_.has(kXRowScales)) facts.x_scales[i] = 1;
    }
    if (!is_first_use && !call_.has(kAffine)) return;
    const int row = thread / kWarpRows * kWarpRows + call_.row_of_quad(thread % 8, thread / 8 % 2);
#pragma unroll 1
    for (int first = 0; first < scheduler_.tile_rows; first += kScaleThreads) {
      facts.affines[first + thread] =
          call_.has(kAffine) && first + row < tile.rows
              ? PendingAffine(call_, tile.matrix, tile.first_row + first + row).get(call_)
              : Affine{call_.output_scale, 0};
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
