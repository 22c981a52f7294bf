// The warp-specialised mainloop for many rows of x. docs/gemv-kernel.md has a drawing.
//
// A persistent block has one producer warpgroup and up to four consumer warpgroups. Each consumer decodes 64
// weight rows into registers, and multiplies them by the tile of x with wgmma. The tensor cores add up a
// span, which is then promoted: added to fp32 totals under its scales. While one consumer promotes, the
// others keep the tensor cores busy. A chained format has nothing to promote.
#pragma once

#include "device/launch.cuh"
#include "gemv/many_rows/outputs.cuh"
#include "gemv/many_rows/producer.cuh"

namespace decodeops::gemv {

template <class Format, int kMostColumns, bool kHasExperts>
class Consumer : TileOutputs {
  using Scales = typename Format::Scales;
  using Sums = float[kMostColumns / 8][4];
  static constexpr int kRowBytes = kTileRowBytes<Format>;
  static constexpr bool kHoldsStages = holds_stages(Format::kIsChained, kMostColumns);
  // A branch between wgmmas would serialise them. So a consumer that holds no stage releases this spare one.
  static constexpr int kNoStage = kMaxStages - 1;

 public:
  __device__ Consumer(const MainloopCall& call, MainloopShared& shared, int consumer)
      : TileOutputs(call, shared, kHasExperts, consumer, Format::kIsSwapped) {}

  __device__ void run(int warp) {
    init_barriers(warp);
    if (kHasExperts) {
      wait_at_group(kBarriersReady, blockDim.x);  // Without a tile it would end while the barrier is open
    } else {
      shares_weights() ? arrive_at_cluster() : arrive_at_group(kBarriersReady, blockDim.x);
    }
    // A warp beyond the tile's rows has to take part in its warpgroup's products. It repeats the first one's.
    int first_row = group_ * kWarpgroupRows + warp % 4 * kWarpRows;
    if (!Format::kIsSwapped && first_row >= scheduler_.tile_rows) first_row = group_ * kWarpgroupRows;
    const int3 place = Format::lane_place();
    const Lane lane = {
        first_row,
        Format::kIsDecoded
            ? pinned(call_.x_tile_bytes +
                     Swizzled<kRowBytes>::offset(first_row + 8 * place.y + place.x, place.z))
            : (Format::kIsSwapped ? 0 : call_.x_tile_bytes) + group_ * kWarpgroupRows * kRowBytes,
        tiles_.empty_barriers_in(blockIdx.y ^ (scheduler_.sharers - 1))};
    scheduler_.for_each_tile(kHasExperts, [&](const Tile& tile) {
      if (tile.is_first) start(tile);

      if (call_.has(kResidual)) request_residual(tile, own_chunks(tile));
      Sums sums;
      multiply<kMostColumns / 8>(sums, tile, lane);
      add_parts(sums, tile);
      with_output_kind(call_,
                       [&](auto kind) { finish<decltype(kind)::value>(sums, tile, own_chunks(tile)); });
    });
  }

 private:
  // What a thread needs in the mainloop, and is the same for all tiles.
  struct Lane {
    int first_row;                 // Its warp's, of the MMA
    uint32_t a;                    // Where in a stage it starts to read that operand
    SharedAddress empty_barriers;  // Of the block that shares the weights
  };

  __device__ void init_barriers(int warp) const {
    const int warps = call_.consumer_warps;
    shared_.tiles.init(call_.stages, call_.full_arrivals, call_.empty_arrivals, warp, warps);
    shared_.windows.init(call_.windows, 2 * kScaleThreads, warps * kWarpSize, warps - 1 - warp, warps);
    shared_.facts_ready.init(2, 2 * kScaleThreads, warps * kWarpSize, warp, warps);
    if (consumer_thread() == kWarpSize) shared_.parts_landed[consumer_].init_unfenced(1);
    if (kHoldsStages && threadIdx.x == blockDim.x - 1) shared_.tiles.empty[kNoStage].init_unfenced(INT16_MAX);
    fence_barrier_init();
  }

  // The consumers have nothing else to do yet, and are many. So they fetch the block's first window.
  __device__ void start(const Tile& tile) const {
    if (has_windows<Format>()) {
      if (!call_.has(kConstantWeights) || call_.has(kXGroupScales)) wait_for_prior_kernels();
      request_window<Format>(window_from(tile, tile.first_k_tile), thread_afresh() - kWarpgroupThreads,
                             call_.consumer_warps * kWarpSize);
      commit_copies();
    }
    wait_for_prior_kernels();
    let_next_kernel_start();
    if (shares_weights()) wait_for_cluster();
    if (has_windows<Format>()) wait_for_copies<0>();
    sync_consumers();  // The barriers and the first window are ready
  }

  // By the narrowest MMAs that cover the tile.
  template <int kN8>
  __device__ void multiply(Sums& sums, const Tile& tile, const Lane& lane) {
    if constexpr (8 * kN8 == kNarrowColumns && kMostColumns == kNarrowColumns && Format::kWeightBits == 4) {
      if (tile.width == 8) return multiply<1>(sums, tile, lane);  // First, since such tiles are the briefest
    }
    constexpr int kStep = width_step(kMostColumns, kHasExperts), kNarrower = kN8 - kStep / 8;
    if constexpr (8 * kNarrower >= (Format::kIsSwapped ? kLeastSwappedRows : kMostColumns - 3 * kStep)) {
      if ((Format::kIsSwapped ? scheduler_.tile_rows : tile.width) < 8 * kN8)
        return multiply<kNarrower>(sums, tile, lane);
    }
#pragma unroll
    for (int i = 0; i < 4 * round_up(kN8, 2); ++i) sums[i / 4][i % 4] = 0;
    typename Format::Accumulator span[kN8][4];
    if constexpr (Format::kIsChained) memset(span, 0, sizeof(span));
    if constexpr (kHoldsStages) fence_registers(span);
    int held = kNoStage;
    for_each_window(tile, [&](const Window& window) {
      const Scales scales(call_, window, lane.first_row);
      if (has_windows<Format>()) windows_.wait_until_full();
      // Exact spans start from it. For other integers it keeps the compiler from serialising the wgmmas.
      if constexpr (std::is_same_v<typename Format::Accumulator, int>) memset(span, 0, sizeof(span));
      bool is_ready = false;
#pragma unroll 1
      for (int k_tile = window.first_k_tile + slice_; k_tile < window.end_k_tile; k_tile += slices_) {
        if constexpr (kHoldsStages) {
          start_k_tile(span, scales, k_tile, lane, held);
        } else {
          multiply_k_tile(sums, span, scales, k_tile, lane, is_ready);
        }
      }
      if constexpr (Format::kIsExact) Format(call_, scales, 0).promote(sums, span);
      if (has_windows<Format>()) windows_.release_by_lanes();
    });
    if constexpr (kHoldsStages) finish_product(span), release(held, lane);
    if constexpr (Format::kIsChained) memcpy(sums, span, sizeof(span));
  }

  template <int kN8>
  __device__ void wait_for_stage() const {
    tiles_.wait_until_full();
    if (kN8 > 1 && kHasExperts) fence_async_proxy();  // cp.async gathered x
  }

  __device__ void release(int stage, const Lane& lane) const {
    tiles_.release(stage, lane.empty_barriers, shares_weights());
  }

  template <class Accumulator, int kN8>
  __device__ void multiply_k_tile(Sums& sums, Accumulator (&span)[kN8][4], const Scales& scales, int k_tile,
                                  const Lane& lane, bool& is_ready) {
    const SharedAddress stage = stage_address(tiles_.stage());
    Piece piece;
#pragma unroll
    for (int first = 0; first < Format::kRounds; first += Format::kSpanRounds) {
      Format format(call_, scales, k_tile * kTileInputs + first * (kTileInputs / Format::kRounds));
      if (first == 0 && !is_ready) wait_for_stage<kN8>();
      if constexpr (Format::kIsDecoded) {
        decode_and_issue(span, format, piece, first, stage, stage + lane.a);
      } else {
        issue_shared_product<typename Format::Operand, 2 * Format::kRounds, Format::kIsExact>(
            span, stage + lane.a, scheduler_.tile_rows * kRowBytes,
            stage + (Format::kIsSwapped ? call_.x_tile_bytes : 0));
        // Asking now takes the wait out of the time in which this consumer leaves the tensor cores idle. It
        // also keeps ptxas from loading the scales between two wgmmas.
        is_ready = tiles_.is_next_full() & !kHasExperts;
      }
      format.end_span();
      finish_product(span);
      if (first + Format::kSpanRounds == Format::kRounds) release(tiles_.stage(), lane), tiles_.advance();
      if constexpr (!Format::kIsExact && !Format::kIsChained) format.promote(sums, span);
    }
  }

  // Each batch of rounds is decoded while the one before is being multiplied.
  template <class Accumulator, int kN8>
  __device__ static void decode_and_issue(Accumulator (&span)[kN8][4], const Format& format, Piece& piece,
                                          int first_round, SharedAddress x, SharedAddress weights) {
    constexpr int kQuarters = Format::kMayHaveZeros && Format::kOrder == Order::natural ? 2 : 3;
    constexpr bool kHasSpareRegisters = 8 * kN8 <= kMostColumns / 4 * kQuarters || Format::kIsChained;
    constexpr int kBatch = kHasSpareRegisters && Format::kSpanRounds > 1 ? 2 : 1;
    // What has been loaded, the compiler decodes at once.
    constexpr int kHalves = kHasSpareRegisters || Format::kPieceRounds == 1 ? 2 : 1,
                  kLoadRounds = Format::kPieceRounds * kHalves / 2;
#pragma unroll
    for (int batch = first_round; batch < first_round + Format::kSpanRounds; batch += kBatch) {
      uint32_t a[2 * kBatch][4];
      if (batch >= first_round + 2 * kBatch) wgmma_wait<1>();  // Which frees registers
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int round = batch + i;
        if (round % kLoadRounds == 0) {
          Format::template load_piece<kHalves>(piece, weights, 8 * kRowBytes, round / Format::kPieceRounds,
                                               round % Format::kPieceRounds / kLoadRounds);
        }
        decode_round(a[2 * i], a[2 * i + 1], format, piece, round);
      }
      batch == first_round && !Format::kIsChained
          ? issue_product<typename Format::Operand>(span, a, x, 2 * batch)
          : issue_product<typename Format::Operand, true>(span, a, x, 2 * batch);
    }
  }

  // Leaves the k-tile's last round to the tensor cores, and its stage `held`.
  template <int kN8>
  __device__ void start_k_tile(float (&span)[kN8][4], const Scales& scales, int k_tile, const Lane& lane,
                               int& held) {
    const SharedAddress stage = stage_address(tiles_.stage());
    Piece piece;
    const auto load = [&](int round) {
      if (round < Format::kRounds && round % Format::kPieceRounds == 0)
        Format::load_piece(piece, stage + lane.a, 8 * kRowBytes, round / Format::kPieceRounds);
    };
#pragma unroll
    for (int first = 0; first < Format::kRounds; first += Format::kSpanRounds) {
      const Format format(call_, scales, k_tile * kTileInputs + first * (kTileInputs / Format::kRounds));
      if (first == 0 && !kHasExperts) tiles_.wait_until_empty();
      if (first == 0) wait_for_stage<kN8>(), load(0);
#pragma unroll
      for (int round = first; round < first + Format::kSpanRounds; ++round) {
        uint32_t a[2][4];
        decode_round(a[0], a[1], format, piece, round);
        issue_product<typename Format::Operand, true>(span, a, stage, 2 * round);
        load(round + 1);
        wgmma_wait<1>();
        if (round == 0) release(held, lane);
      }
    }
    held = tiles_.stage(), tiles_.advance_unevenly();
  }
};

// A block starts with the same registers for every thread, and the producer hands most of its own to the
// consumers.
constexpr int kProducerRegisters = 32;
template <int kMostColumns>
constexpr int kConsumerRegisters = most_consumers(kMostColumns, kIsHopper) == 4 ? 112 : 160;
template <int kMostColumns>
constexpr int kLaunchRegisters = most_consumers(kMostColumns, kIsHopper) == 4 ? 96 : 128;

// Testing for experts at run time would cost a small dense product a twentieth of its time.
template <class Format, int kMostColumns, bool kHasExperts>
__global__ void __maxnreg__(kLaunchRegisters<kMostColumns>)
    many_rows_kernel(const __grid_constant__ MainloopCall call) {
  // These are never launched.
  if (!has_wgmma() &&
      (kMostColumns == kWideColumns || Format::kIsChained || std::is_same_v<typename Format::Operand, e4m3>))
    return;
  // Through a shuffle, or the compiler would read the address from a special register for every k-tile.
  auto& shared = at<MainloopShared>(shared_pointer(from_lane(shared_address(dynamic_shared()), 0)));
  const int warp = warp_id();
  if (threadIdx.x / kScaleThreads == 1) call.first_lines.prefetch(threadIdx.x - kScaleThreads, kScaleThreads);
  if (warp < 4) {
    change_registers<kLaunchRegisters<kMostColumns>, kProducerRegisters>();
    Producer<Format>(call, shared, kHasExperts).run(warp);
    if (!kHasExperts && call.scheduler.sharers > 1) meet_cluster();
  } else {
    change_registers<kLaunchRegisters<kMostColumns>, kConsumerRegisters<kMostColumns>>();
    Consumer<Format, kMostColumns, kHasExperts>(call, shared, warp / 4 - 1).run(warp - 4);
    if (!kHasExperts && call.scheduler.sharers > 1)
      meet_cluster();  // Barriers must outlast the other block's arrivals
  }
}

template <class Format, bool kHasExperts>
void launch_many_rows(const MainloopCall& call, const LaunchShape& shape, const Gpu& gpu) {
  if (call.scheduler.tile_columns > kNarrowColumns) {
    if constexpr (Format::kTiles != Tiles::narrow)
      launch<many_rows_kernel<Format, kWideColumns, kHasExperts>>(gpu, shape, call);
  } else if constexpr (Format::kTiles != Tiles::wide) {
    launch<many_rows_kernel<Format, kNarrowColumns, kHasExperts>>(gpu, shape, call);
  }
}

// In a file of its own, which compiles beside that of the dense kernels.
void launch_experts(const MainloopCall& call, const Weights& weights, DType operand, const LaunchShape& shape,
                    const Gpu& gpu);

}  // namespace decodeops::gemv
