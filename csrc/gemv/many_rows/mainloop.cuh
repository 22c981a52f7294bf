// The warp-specialised mainloop for many rows of x. docs/gemv-kernel.md has a drawing.
//
// A persistent block has one producer warpgroup and up to four consumer warpgroups. Each consumer decodes 64
// weight rows into registers, and multiplies them by the tile of x with wgmma. The tensor cores add up a
// span, which is then promoted: added to fp32 totals under its scales. While one consumer promotes, the
// others keep the tensor cores busy.
#pragma once

#include "gemv/many_rows/outputs.cuh"
#include "gemv/many_rows/producer.cuh"

namespace decodeops::gemv {

template <class Format, int kMostColumns>
class Consumer : TileOutputs {
  using Scales = typename Format::Scales;
  using Sums = float[kMostColumns / 8][4];
  static constexpr bool kHasGroups = Scales::kKind == ScaleKind::groups;
  static constexpr int kRowBytes = kTileRowBytes<Format>;

 public:
  using TileOutputs::TileOutputs;

  // A warp beyond the tile's rows has to take part in its warpgroup's products. It repeats the first one's.
  __device__ void run(int consumer_warp) {
    const int warp = consumer_warp * kWarpRows < scheduler_.tile_rows ? consumer_warp : 0,
              consumer = consumer_warp / 4;
    const int3 place = Format::lane_place();
    const int row = (kWarpRows * warp >> call_.stack_shift) + place.x;
    const uint32_t weights =
        pinned(call_.x_tile_bytes + Swizzled<kRowBytes>::offset(row, place.z) + place.y * lower_offset());
    bool is_first = true;
    init_barriers(consumer_warp);
    scheduler_.for_each_tile([&](const Tile&) { meet_block(); },
                             [&](const Tile& tile) {
                               if (is_first) start(tile);
                               is_first = false;
                               fill_tables(tile, consumer);
                               Sums sums = {};
                               multiply<kMostColumns / 8>(sums, tile, warp, weights);
                               with_output_kind(call_, [&](auto kind) {
                                 constexpr OutputKind kKind = decltype(kind)::value;
                                 tile.is_split ? finish<true, kKind>(sums, tile, consumer)
                                               : finish<false, kKind>(sums, tile, consumer);
                               });
                             });
  }

 private:
  __device__ int lower_offset() const {
    return call_.stack_shift ? stack_tile_rows() * Format::kBytes : 8 * kRowBytes;
  }

  // A warp sets up one barrier at a time, in 30 ns each, so the consumers' warps share the work.
  __device__ void init_barriers(int consumer_warp) const {
    if (lane_id() != 0) return;
    const int warps = warp_count() - 4, x_arrivals = call_.has(kExperts) ? kWarpSize : tile_copy_arrivals();
#pragma unroll 1
    for (int i = consumer_warp; i < call_.stages; i += warps)
      shared_.tiles.init_stage(i, (1 + call_.stack_shift) * tile_copy_arrivals() + x_arrivals,
                               warps * scheduler_.x_sharers);
#pragma unroll 1
    for (int i = warps - 1 - consumer_warp; i < call_.windows; i += warps)
      shared_.windows.init_stage(i, 2 * kScaleThreads, warps);
    fence_async_proxy();
  }

  // The consumers have nothing else to do yet, and are many. So they fetch the block's first window of group
  // scales. Such formats come after the packing of x, which has waited for whatever wrote them.
  __device__ void start(const Tile& tile) const {
    if constexpr (kHasGroups) {
      const int first_row = thread_afresh() / kWarpSize * kWarpRows - kWarpgroupRows;
      GroupWindow::request(call_, {stage_address(call_.stages), tile, tile.first_k_tile, 0}, first_row,
                           first_row + kWarpRows, lane_id(), kWarpSize);
      commit_copies();
    }
    wait_for_prior_kernels();
    let_next_kernel_start();
    if constexpr (kHasGroups) {
      wait_for_copies<0>();
      // A warp beyond the tile's rows reads the first one's.
      scheduler_.tile_rows % kWarpgroupRows ? sync_consumers() : __syncwarp();
    }
  }

  // By the narrowest MMAs that cover the tile.
  template <int kN8>
  __device__ void multiply(Sums& sums, const Tile& tile, int warp, uint32_t weights) {
    if constexpr (constexpr int kNarrower = kN8 - kMostColumns / 8 / kWidths; kNarrower > 0) {
      if (tile.width < 8 * kN8) return multiply<kNarrower>(sums, tile, warp, weights);
    }
    for_each_window(tile, [&](const Window& window) {
      const Scales scales(call_, window, kWarpRows * warp);
      if (has_windows<Format>()) windows_.wait_until_full();
      typename Format::Accumulator span[kN8][4];
      // Exact spans start from it. For other integers it keeps the compiler from serialising the wgmmas.
      if constexpr (std::is_same_v<typename Format::Accumulator, int>) memset(span, 0, sizeof(span));
#pragma unroll 1
      for (int k_tile = window.first_k_tile; k_tile < window.end_k_tile; ++k_tile)
        multiply_k_tile(sums, span, scales, k_tile, weights);
      if constexpr (Format::kIsExact) Format(call_, scales, 0).promote(sums, span);
      if (has_windows<Format>()) windows_.release();
    });
  }

  // Each batch of rounds is decoded while the one before is being multiplied.
  template <class Accumulator, int kN8>
  __device__ void multiply_k_tile(Sums& sums, Accumulator (&span)[kN8][4], const Scales& scales, int k_tile,
                                  uint32_t weights) {
    constexpr bool kHasSpareRegisters = 8 * kN8 < kMostColumns;
    constexpr int kBatch = kHasSpareRegisters && Format::kSpanRounds > 1 ? 2 : 1;
    // What has been loaded, the compiler decodes at once.
    constexpr int kHalves = kHasSpareRegisters || Format::kPieceRounds == 1 ? 2 : 1,
                  kLoadRounds = Format::kPieceRounds * kHalves / 2;
    const SharedAddress stage = stage_address(tiles_.stage());
    Piece piece;
#pragma unroll
    for (int first = 0; first < Format::kRounds; first += Format::kSpanRounds) {
      Format format(call_, scales, k_tile * kTileInputs + first * (kTileInputs / Format::kRounds));
      if (first == 0) tiles_.wait_until_full();
      if (first == 0 && call_.has(kExperts)) fence_async_proxy();  // cp.async gathered x
#pragma unroll
      for (int batch = first; batch < first + Format::kSpanRounds; batch += kBatch) {
        uint32_t a[2 * kBatch][4];
        if (batch >= first + 2 * kBatch) wgmma_wait<1>();  // Which frees registers
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int round = batch + i, index = round / Format::kPieceRounds;
          if (round % kLoadRounds == 0) {
            Format::template load_piece<kHalves>(
                piece, stage + weights + index / 2 * stack_tile_rows() * kRowBytes, lower_offset(), index % 2,
                round % Format::kPieceRounds / kLoadRounds);
          }
          decode_round(a[2 * i], a[2 * i + 1], format, piece, round);
        }
        batch == first && !Format::kIsExact
            ? issue_product<typename Format::Operand>(span, a, stage, 2 * batch)
            : issue_product<typename Format::Operand, true>(span, a, stage, 2 * batch);
      }
      format.end_span();
      finish_product(span);
      if (first + Format::kSpanRounds == Format::kRounds)
        tiles_.release(8 * kN8 >= kLeastSharedColumns && scheduler_.x_sharers > 1);
      if constexpr (!Format::kIsExact) format.promote(sums, span);
    }
  }
};

// A block starts with the same registers for every thread, and the producer hands most of its own to the
// consumers.
constexpr int kProducerRegisters = 32;
template <int kMostColumns>
constexpr int kConsumerRegisters = most_consumers(kMostColumns, kIsHopper) == 4 ? 112 : 160;
template <int kMostColumns>
constexpr int kLaunchRegisters = most_consumers(kMostColumns, kIsHopper) == 4 ? 96 : 128;

template <class Format, int kMostColumns>
__global__ void __maxnreg__(kLaunchRegisters<kMostColumns>)
    many_rows_kernel(const __grid_constant__ MainloopCall call) {
  // These are never launched.
  if (!has_wgmma() && (kMostColumns == kWideColumns || std::is_same_v<typename Format::Operand, e4m3>))
    return;
  // Through a shuffle, or the compiler would read the address from a special register for every k-tile.
  auto& shared = at<MainloopShared>(shared_pointer(from_lane(shared_address(dynamic_shared()), 0)));
  const int warp = warp_id();
  if (warp < 4) {
    change_registers<kLaunchRegisters<kMostColumns>, kProducerRegisters>();
    Producer<Format>(call, shared).run(warp);
    if (gridDim.y > 1) meet_cluster();
  } else {
    change_registers<kLaunchRegisters<kMostColumns>, kConsumerRegisters<kMostColumns>>();
    Consumer<Format, kMostColumns>(call, shared).run(warp - 4);
    if (gridDim.y > 1) meet_cluster();  // Shared memory must outlast its uses by other blocks
  }
}

}  // namespace decodeops::gemv
