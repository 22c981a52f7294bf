// The warp-specialised mainloop for many rows of x. docs/gemv-kernel.md has a drawing.
//
// A persistent block has one producer warpgroup and up to four consumer warpgroups. Of the producer's warps,
// one copies tiles of weights with TMA, one tiles of x, and two windows of scales. Each consumer decodes 64
// weight rows into registers, and multiplies them by the tile of x with wgmma. The tensor cores add up a
// span, which is then promoted: added to fp32 totals under its scales. While one consumer promotes, the
// others keep the tensor cores busy.
#pragma once

#include "device/pipeline.cuh"
#include "device/tile_copy.cuh"
#include "device/warpgroup.cuh"
#include "gemv/many_rows/plan.cuh"

namespace decodeops::gemv {

constexpr int kScaleThreads = 2 * kWarpSize;

struct MainloopCall : TileCall {
  TensorMap weight_tiles, x_tiles;
};

struct alignas(1024) MainloopShared {
  PipelineBarriers<kMaxStages> tiles;
  PipelineBarriers<kMaxWindows> windows;
  const char* x_rows[kWideColumns];  // Of an expert's tile
};
static_assert(sizeof(MainloopShared) == kHeaderBytes);

// Each of its public functions is one warp's role.
template <class Format, int kMostColumns>
class ManyRowsMainloop {
  using Scales = typename Format::Scales;
  using Sums = float[kMostColumns / 8][4];
  static constexpr bool kHasGroups = Scales::kKind == ScaleKind::groups;
  static constexpr int kXSlabs = sizeof(typename Format::Operand);
  // Of a row in shared memory. A k-tile of 16-bit weights is two tiles there.
  static constexpr int kRowBytes = Format::kBytes < 128 ? Format::kBytes : 128;

 public:
  __device__ ManyRowsMainloop(const MainloopCall& call, MainloopShared& shared)
      : call_(call),
        scheduler_(call.scheduler),
        shared_(shared),
        first_stage_(shared_address(&shared + 1)),
        tiles_(shared.tiles, call.stages),
        windows_(shared.windows, call.windows) {}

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
                               if (!has_windows()) return;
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

  // A warp beyond the tile's rows has to take part in its warpgroup's products. It repeats the first one's.
  __device__ void consume(int consumer_warp) {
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

  // The producer's part in finish().
  __device__ void meet_splits() const {
    if (scheduler_.has_split_tile()) sync_cluster();
  }

 private:
  __device__ bool has_windows() const {
    return kHasGroups || (Scales::kKind == ScaleKind::blocks && call_.has(kBlockScales));
  }
  __device__ SharedAddress stage_address(int stage) const { return first_stage_ + stage * call_.stage_bytes; }
  __device__ SharedAddress consumer_shared(int consumer) const {
    return first_stage_ + call_.consumers_offset + consumer * sizeof(ConsumerShared);
  }

  // A stage has a tile's gates and then its ups, if they are stacked.
  __device__ int stack_tile_rows() const { return scheduler_.tile_rows >> call_.stack_shift; }
  __device__ int lower_offset() const {
    return call_.stack_shift ? stack_tile_rows() * Format::kBytes : 8 * kRowBytes;
  }

  __device__ int x_row(int column) const {
    return call_.has(kExperts) ? call_.pairs_per_x_row.divide(call_.sorted_pairs[column]) : column;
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

  // Every warp comes here once, after which the barriers are ready.
  __device__ void meet_block() const { scheduler_.x_sharers > 1 ? sync_cluster() : sync_warps(); }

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
    if constexpr (kHasGroups) wait_for_copies<0>(), __syncwarp();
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

  template <class Visit>
  __device__ void for_each_window(const Tile& tile, Visit visit) const {
#pragma unroll 1
    for (int first = tile.first_k_tile; first < tile.end_k_tile; first += call_.window_k_tiles) {
      visit(Window{stage_address(call_.stages) + windows_.stage() * call_.window_bytes, tile, first,
                   uniform_min(tile.end_k_tile, first + call_.window_k_tiles)});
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

  // By the narrowest MMAs that cover the tile.
  template <int kN8>
  __device__ void multiply(Sums& sums, const Tile& tile, int warp, uint32_t weights) {
    if constexpr (constexpr int kNarrower = kN8 - kMostColumns / 8 / kWidths; kNarrower > 0) {
      if (tile.width < 8 * kN8) return multiply<kNarrower>(sums, tile, warp, weights);
    }
    for_each_window(tile, [&](const Window& window) {
      const Scales scales(call_, window, kWarpRows * warp);
      if (has_windows()) windows_.wait_until_full();
      typename Format::Accumulator span[kN8][4];
      // Exact spans start from it. For other integers it keeps the compiler from serialising the wgmmas.
      if constexpr (std::is_same_v<typename Format::Accumulator, int>) memset(span, 0, sizeof(span));
#pragma unroll 1
      for (int k_tile = window.first_k_tile; k_tile < window.end_k_tile; ++k_tile)
        multiply_k_tile(sums, span, scales, k_tile, weights);
      if constexpr (Format::kIsExact) Format(call_, scales, 0).promote(sums, span);
      if (has_windows()) windows_.release();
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

  // What the epilogue needs to know of the consumer's rows, and of the tile's columns.
  __device__ void fill_tables(const Tile& tile, int consumer) const {
    auto& own = at<ConsumerShared>(shared_pointer(consumer_shared(consumer)));
    const int thread = thread_afresh() % kWarpgroupThreads;
    // Different warps see to the two tables, unless the tile is wide.
    const int own_row = kWarpgroupThreads - 1 - thread, row = consumer * kWarpgroupRows + own_row;
    const bool has_affine = call_.has(kAffine) && own_row < kWarpgroupRows && row < tile.rows;
    const PendingAffine affine =
        has_affine ? PendingAffine(call_, tile.matrix, tile.first_row + row) : PendingAffine();
    if (thread < tile.columns) {
      const int column = tile.first_column + thread;
      const float x_scale =
          call_.has(kXRowScales) ? element_at(call_.x_scales, tile.x_matrix, x_row(column), 0) : 1;
      own.columns[thread] = {call_.has(kExperts) ? call_.sorted_pairs[column] : column >> call_.terms_log2,
                             x_scale};
    }
    if (has_affine) own.affines[own_row % 8 / 2][own_row / 8][own_row % 2] = affine.get(call_);
  }

  // Takes a consumer's sums through shared memory to the epilogue, where a thread has 8 rows of one column.
  //
  // This is also split-K's fix-up. A split tile is a block's last, so all of its sums fit in place of the
  // stages. The blocks of the cluster take turns at its columns, and add up their parts in the order of K.
  template <bool kIsSplit, OutputKind kKind>
  __device__ void finish(const Sums& sums, const Tile& tile, int consumer) const {
    constexpr int kUnrolled = kIsSplit || kKind == OutputKind::any ? 1 : kMostColumns / kStagedColumns;
    const int terms_log2 = kKind == OutputKind::any ? call_.terms_log2 : 0;
    const uint32_t thread = thread_afresh() % kWarpgroupThreads;
    const auto& own = at<ConsumerShared>(shared_pointer(consumer_shared(consumer)));
    const SharedAddress staged = kIsSplit
                                     ? first_stage_ + consumer * scheduler_.tile_columns * kStagedColumnBytes
                                     : shared_address(own.sums);
    SharedAddress halves[2];
    for (int half = 0; half < 2; ++half)
      halves[half] = staged + staged_offset(thread / kWarpSize * kWarpRows +
                                                call_.row_of_quad(thread % kWarpSize / 4, half),
                                            thread % 4 * 2);
    const auto stage = [&](int first, int place) {
#pragma unroll
      for (int i = 0; i < kStagedColumns / 2; ++i)
        store_shared(halves[i % 4 / 2] + (place + i / 4 * 8 + i % 2) * kStagedColumnBytes,
                     sums[first / 8 + i / 4][i % 4]);
    };
    const int row = thread % 8 * 8, first_row = consumer * kWarpgroupRows + row;
    const Outputs<8, kKind> outputs(call_, tile.x_matrix, tile.first_row + first_row, tile.rows - first_row);
    const int step = kIsSplit ? kStagedColumns * scheduler_.splits : kStagedColumns;
    const int first_column = (kIsSplit ? thread / 8 * scheduler_.splits + blockIdx.y : thread / 8)
                             << terms_log2;
    int column = first_column;
    const int end = first_row < tile.rows && column < step ? tile.columns : 0;

    if constexpr (kIsSplit) {
      sync_group(kAllConsumers, blockDim.x - kWarpgroupThreads);
#pragma unroll
      for (int first = 0; first < kMostColumns; first += kStagedColumns) {
        if (first < tile.columns) stage(first, first);
      }
      sync_cluster();
    } else {
      stage(0, 0);
      sync_group(1 + consumer, kWarpgroupThreads);
    }

#pragma unroll kUnrolled
    for (int first = step; kIsSplit || first <= kMostColumns; first += step, column += step) {
      const bool is_live = column < end;
      const ColumnFacts facts = own.columns[(kIsSplit || kKind == OutputKind::any) && !is_live ? 0 : column];
      typename Outputs<8, kKind>::Residual residual = {};
      if (is_live) residual = outputs.fetch_residual(call_, facts.out_row);
      float values[8] = {};
      if (is_live) {
        const uint32_t place = kIsSplit ? column : first_column;
        load_sums<kIsSplit>(values, staged + staged_offset(row, place));
#pragma unroll 1
        for (int term = 1; term < 1 << terms_log2; ++term) {
          float more[8];
          load_sums<kIsSplit>(more, staged + staged_offset(row, place + term));
          for (int i = 0; i < 8; ++i) values[i] += more[i];
        }
#pragma unroll
        for (int i = 0; i < 8; i += 2) {
          float4 two = {call_.output_scale, 0, call_.output_scale, 0};
          if (call_.has(kAffine)) two = load_shared<float4>(shared_address(own.affines[i / 2][row / 8]));
          values[i] = Affine{two.x, two.y}(values[i] * facts.x_scale),
          values[i + 1] = Affine{two.z, two.w}(values[i + 1] * facts.x_scale);
        }
      }
      if constexpr (!kIsSplit) {
        sync_group(1 + consumer, kWarpgroupThreads);
#pragma unroll
        for (int next = kStagedColumns; next < kMostColumns; next += kStagedColumns) {
          if (next == first) stage(next, 0);
        }
      }
      if (is_live) outputs.write(call_, facts.out_row, values, residual);
      if (first >= tile.columns) return;
      if constexpr (!kIsSplit) sync_group(1 + consumer, kWarpgroupThreads);
    }
  }

  // A column has the first four of every eight rows, and then the others, so that eight threads read a whole
  // line. The swizzle spreads a warp's stores over the banks.
  __device__ static uint32_t staged_offset(uint32_t row, uint32_t column) {
    const uint32_t half = row / 4 % 2;
    return column * kStagedColumnBytes + half * 128 + (row / 8 ^ (column & 6) ^ half) * 16 + row % 4 * 4;
  }

  template <bool kIsSplit>
  __device__ void load_sums(float (&values)[8], SharedAddress first) const {
    const SharedAddress halves[] = {first, first ^ (128 + 16)};
    if constexpr (kIsSplit) {
      constexpr int kAtOnce = 4;
      memset(values, 0, sizeof(values));
#pragma unroll 1
      for (int split = 0; split < scheduler_.splits; split += kAtOnce) {
        float4 parts[2 * kAtOnce] = {};
#pragma unroll
        for (int i = 0; i < 2 * kAtOnce; ++i) {
          if (split + i / 2 < scheduler_.splits) parts[i] = load_from_block(halves[i % 2], split + i / 2);
        }
#pragma unroll
        for (int i = 0; i < 2 * kAtOnce; ++i) add_quad(values, i % 2 * 4, parts[i]);
      }
    } else {
      const float4 quads[] = {load_shared<float4>(halves[0]), load_shared<float4>(halves[1])};
      memcpy(values, quads, sizeof(values));
    }
  }

  static constexpr int kAllConsumers = 5;  // A barrier's id, after those of each consumer

  const MainloopCall& call_;
  const Scheduler& scheduler_;
  MainloopShared& shared_;
  const SharedAddress first_stage_;
  Pipeline<kMaxStages> tiles_;
  Pipeline<kMaxWindows> windows_;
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
  ManyRowsMainloop<Format, kMostColumns> mainloop(call, shared);
  if (warp < 4) {
    change_registers<kLaunchRegisters<kMostColumns>, kProducerRegisters>();
    warp == 0 ? mainloop.copy_weights() : warp == 1 ? mainloop.copy_x() : mainloop.copy_scales();
    mainloop.meet_splits();
    if (gridDim.y > 1) meet_cluster();
  } else {
    change_registers<kLaunchRegisters<kMostColumns>, kConsumerRegisters<kMostColumns>>();
    mainloop.consume(warp - 4);
    if (gridDim.y > 1) meet_cluster();  // Shared memory must outlast its uses by other blocks
  }
}

}  // namespace decodeops::gemv
