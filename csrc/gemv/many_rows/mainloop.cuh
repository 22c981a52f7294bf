// The warp-specialised mainloop for many rows of x. docs/gemv-kernel.md has a drawing.
//
// A persistent block has one producer warpgroup and up to three consumer warpgroups. Of the producer's warps,
// one copies tiles of weights with TMA, one tiles of x, and two windows of scales. Each consumer decodes 64
// weight rows into registers, and multiplies them by the tile of x with wgmma. The tensor cores add up at
// most a k-tile, which is then promoted: added to fp32 totals under its scales. While one consumer promotes,
// the others keep the tensor cores busy.
#pragma once

#include "device/pipeline.cuh"
#include "device/tile_copy.cuh"
#include "device/warpgroup.cuh"
#include "gemv/formats/tile.cuh"
#include "gemv/many_rows/epilogue.cuh"

namespace decodeops::gemv {

struct MainloopCall : TileCall {
  TensorMap weight_tiles, x_tiles;
};

// The stages follow it, each a tile of x and then one of weights. The windows of scales come last.
struct alignas(kBarrierBytes) MainloopShared {
  PipelineBarriers<kMaxStages> tiles;
  PipelineBarriers<kMaxWindows> windows;
};
static_assert(sizeof(MainloopShared) == kBarrierBytes);

// For tiles of 8 * kN8 columns. Each of its public functions is one warp's role.
template <class Format, int kN8>
class Mainloop {
  using Scales = typename Format::Scales;
  using Sums = float[kN8][4];
  static constexpr int kXSlabs = sizeof(typename Format::Operand), kXBytes = kXSlabs * 8 * kN8 * 128;

 public:
  __device__ Mainloop(const MainloopCall& call, MainloopShared& shared)
      : call_(call),
        scheduler_(call.scheduler),
        first_stage_(shared_address(&shared + 1)),
        tiles_(shared.tiles, call.stages),
        windows_(shared.windows, call.windows) {}

  // Memory serves requests roughly in order. So only a few go out before the first stage has landed, or its x
  // and its scales would wait behind a ring full of weights.
  __device__ void copy_weights() {
    if (!has_final_weights()) wait_for_prior_kernels();
    const Pipeline<kMaxStages> first = tiles_;
    int head_start = call_.head_start;
    for_each_k_tile([&](const WorkItem& item, int k_tile, SharedAddress stage, Barrier& full) {
      if (head_start >= 0 && head_start-- == 0) first.wait_until_full();
#pragma unroll 1
      for (int part = 0; part <= scheduler_.is_stacked; ++part) {
        const TileOrigin origin = {k_tile * Format::kBytes, TileRow{part, 0}.in_matrix(scheduler_, item),
                                   item.matrix};
        copy_tiles<Format::kRowBytes, Format::kBytes / Format::kRowBytes>(
            stage + kXBytes + part * scheduler_.part_rows * Format::kBytes,
            scheduler_.part_rows * Format::kRowBytes, call_.weight_tiles, origin, full,
            item.reads_weights_once);
      }
    });
  }

  __device__ void copy_x() {
    wait_for_prior_kernels();
    for_each_k_tile([&](const WorkItem& item, int k_tile, SharedAddress stage, Barrier& full) {
      const TileOrigin origin = {k_tile * kXSlabs * 128, item.first_column, item.x_matrix};
      copy_tiles<128, kXSlabs>(stage, kXBytes / kXSlabs, call_.x_tiles, origin, full, false);
    });
  }

  __device__ void copy_scales(int thread) {
    if (!call_.windows) return;
    if (!has_final_weights() || std::is_same_v<Scales, BlockScales>) wait_for_prior_kernels();
    scheduler_.for_each_item([&](const WorkItem& item) {
#pragma unroll 1
      for (int k_tile = item.first_k_tile; k_tile < item.end_k_tile; k_tile += call_.window_k_tiles) {
        windows_.produce([&](int, Barrier& full) {
          Scales::template request<kN8>(call_, window(item, k_tile), thread);
          arrive_after_copies(full);
          full.arrive();  // For its plain stores
        });
      }
    });
  }

  // A warp beyond the tile's rows has to take part in its warpgroup's products. It repeats the first one's.
  __device__ void consume(int consumer_warp) {
    const bool has_rows = consumer_warp * kWarpRows < scheduler_.tile_rows;
    const int warp = has_rows ? consumer_warp : 0;
    const uint32_t weights = pinned(kXBytes + Format::lane_offset(scheduler_, warp));
    if (!call_.follows_packing) wait_for_prior_kernels();
    let_next_kernel_start();
    scheduler_.for_each_item([&](const WorkItem& item) {
      Sums sums = {};
      const auto finish = [&](const Epilogue<kN8>& epilogue) {
        if (item.is_split ? add_splits(sums, warp, has_rows) : has_rows) epilogue.write(sums);
      };
      // Where there are registers for it, the epilogue's loads travel during the mainloop.
      if constexpr (kN8 <= 10) {
        const Epilogue<kN8> epilogue(call_, item, warp);
        multiply(sums, item, warp, weights);
        finish(epilogue);
      } else {
        multiply(sums, item, warp, weights);
        finish(Epilogue<kN8>(call_, item, warp));
      }
    });
  }

  // The producer's part in add_splits().
  __device__ void meet_splits() const {
    if (scheduler_.has_split_tile()) meet_cluster(), sync_cluster();
  }

 private:
  __device__ bool has_final_weights() const { return call_.constant_weights || call_.follows_packing; }

  template <class Copy>
  __device__ void for_each_k_tile(Copy copy) {
    scheduler_.for_each_item([&](const WorkItem& item) {
#pragma unroll 1
      for (int k_tile = item.first_k_tile; k_tile < item.end_k_tile; ++k_tile)
        tiles_.produce([&](int stage, Barrier& full) { copy(item, k_tile, stage_address(stage), full); });
    });
  }

  __device__ SharedAddress stage_address(int stage) const { return first_stage_ + stage * call_.stage_bytes; }

  __device__ Window window(const WorkItem& item, int first_k_tile) const {
    return {stage_address(call_.stages) + windows_.stage() * call_.window_bytes, item, first_k_tile};
  }

  __device__ void multiply(Sums& sums, const WorkItem& item, int warp, uint32_t weights) {
#pragma unroll 1
    for (int k_tile = item.first_k_tile; k_tile < item.end_k_tile;) {
      const Scales scales(call_, window(item, k_tile), warp);
      if (call_.windows) windows_.wait_until_full();
#pragma unroll 1
      for (const int end = min(item.end_k_tile, k_tile + call_.window_k_tiles); k_tile < end; ++k_tile)
        multiply_k_tile(sums, scales, k_tile, weights);
      if (call_.windows) windows_.release();
    }
  }

  // Each batch of rounds is decoded while the one before is being multiplied.
  __device__ void multiply_k_tile(Sums& sums, const Scales& scales, int k_tile, uint32_t weights) {
    constexpr int kBatch = kN8 <= 10 ? std::min(2, Format::kSpanRounds) : 1;
    const SharedAddress stage = stage_address(tiles_.stage());
    Format tile(call_, scales, stage + weights, k_tile);
#pragma unroll
    for (int first = 0; first < Format::kRounds; first += Format::kSpanRounds) {
      typename Format::Accumulator span[kN8][4];
      tile.begin_span(first / Format::kSpanRounds);
      if (first == 0) tiles_.wait_until_full();
#pragma unroll
      for (int round = first; round < first + Format::kSpanRounds; round += kBatch) {
        uint32_t a[2 * kBatch][4];
        if (round >= first + 2 * kBatch) wgmma_wait<1>();  // Which frees registers
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          uint32_t upper[4], lower[4];
          tile.decode(upper, lower, round + i);
          set_operands(a[2 * i], a[2 * i + 1], upper, lower);
        }
        round == first ? issue_product<typename Format::Operand>(span, a, stage, 2 * round)
                       : issue_product<typename Format::Operand, true>(span, a, stage, 2 * round);
      }
      tile.end_span();
      finish_product(span);
      if (first + Format::kSpanRounds == Format::kRounds) tiles_.release();
      tile.promote(sums, span);
    }
  }

  // Split-K's fix-up. The blocks of a cluster take turns at the warps' rows. Every block sends its partial
  // sums to the one whose turn it is, into the stages, which are free after the last item. That one adds them
  // up in the order of K, so results repeat. Returns whether this warp now has the totals.
  __device__ bool add_splits(Sums& sums, int warp, bool has_rows) const {
    constexpr int kTileBytes = kWarpSize * sizeof(float4), kSplitBytes = kN8 * kTileBytes;
    const int splits = scheduler_.splits, owner = warp % splits, split = blockIdx.y;
    const SharedAddress inbox = first_stage_ + (warp - owner) * kSplitBytes + lane_id() * sizeof(float4);
    meet_cluster();
#pragma unroll
    for (int j = 0; j < kN8 && has_rows; ++j)
      store_to_block(inbox + split * kSplitBytes + j * kTileBytes, owner,
                     {sums[j][0], sums[j][1], sums[j][2], sums[j][3]});
    sync_cluster();
    if (!has_rows || owner != split) return false;
    memset(sums, 0, sizeof(Sums));
#pragma unroll 1
    for (SharedAddress from = inbox; from < inbox + splits * kSplitBytes; from += kSplitBytes) {
#pragma unroll
      for (int j = 0; j < kN8; ++j) {
        const auto part = load_shared<float4>(from + j * kTileBytes);
        sums[j][0] += part.x, sums[j][1] += part.y, sums[j][2] += part.z, sums[j][3] += part.w;
      }
    }
    return true;
  }

  const MainloopCall& call_;
  const Scheduler& scheduler_;
  const SharedAddress first_stage_;
  Pipeline<kMaxStages> tiles_;
  Pipeline<kMaxWindows> windows_;
};

// A block starts with the same registers for every thread, and the producer hands most of its own to the
// consumers. Narrow tiles leave some free, so that the block can start beside the kernel that packs its x.
constexpr int kProducerRegisters = 32;
template <int kN8>
constexpr int kConsumerRegisters = kIsHopper && kN8 <= 6 ? 128 : 160;
template <int kN8>
constexpr int kLaunchRegisters =
    (kProducerRegisters + kMaxConsumers * kConsumerRegisters<kN8>) / (1 + kMaxConsumers);

template <class Format, int kN8>
__global__ void __maxnreg__(kLaunchRegisters<kN8>)
    many_rows_kernel(const __grid_constant__ MainloopCall call) {
  if (!has_wgmma() && !runs_without_wgmma<Format>(8 * kN8)) return;  // Never launched
  // Through a shuffle, or the compiler would read the address from a special register for every k-tile.
  auto& shared = at<MainloopShared>(shared_pointer(from_lane(shared_address(dynamic_shared()), 0)));
  const int warp = warp_id(), consumer_warps = warp_count() - 4;
  if (threadIdx.x == 0) prefetch_descriptor(call.weight_tiles), prefetch_descriptor(call.x_tiles);
  shared.tiles.init(call.stages, (2 + call.scheduler.is_stacked) * tile_copy_arrivals(), consumer_warps,
                    warp);
  shared.windows.init(call.windows, 2 * kScaleThreads, consumer_warps, warp_count() - 1 - warp);
  fence_async_proxy();
  __syncthreads();

  Mainloop<Format, kN8> mainloop(call, shared);
  if (warp < 4) {
    change_registers<kLaunchRegisters<kN8>, kProducerRegisters>();
    warp == 0   ? mainloop.copy_weights()
    : warp == 1 ? mainloop.copy_x()
                : mainloop.copy_scales(threadIdx.x - 64);
    mainloop.meet_splits();
  } else {
    change_registers<kLaunchRegisters<kN8>, kConsumerRegisters<kN8>>();
    mainloop.consume(warp - 4);
  }
}

}  // namespace decodeops::gemv
