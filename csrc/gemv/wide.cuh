// The kernels for many rows of x.
//
// A first kernel writes x out as slabs of B operands. In the second, a block multiplies 128 weight rows by up
// to 128 columns over a range of K: each of eight warps streams its own 16 rows, and they share the slabs.
// Where K is split to fill the GPU, a third kernel adds up the splits.
#pragma once

#include <algorithm>

#include "device/launch.cuh"
#include "device/warpgroup.cuh"
#include "gemv/activations.cuh"
#include "gemv/stream.cuh"

namespace decodeops::gemv {

#ifndef TUNE_WSTAGES
#define TUNE_WSTAGES 3
#endif
#ifndef TUNE_TWO
#define TUNE_TWO 4
#endif
#ifndef TUNE_OVERLAP
#define TUNE_OVERLAP 1
#endif
constexpr int kWindowUnits = 4;  // More than a ring holds, so a window lands before it is needed
constexpr int kWideWarps = 8;
constexpr int kWideRows = kWideWarps * kUnitRows;
constexpr int kMaxSlabStages = 8;
constexpr int kSmallThreads = 256;

struct WideCall : Call {
  int columns = 0;  // Of the B operand
  int tile_columns = 0, column_tiles = 0;
  int splits = 1, split_chunks = 0;
  int slab_stages = 0;

  int partial_pitch = 0;     // N, rounded up to whole vectors
  int64_t tile_bytes = 0;    // Of the slabs of one column tile
  char* slabs = nullptr;     // [batch, column tile, slab]
  float* partial = nullptr;  // [batch, split, column, N], unless sums go straight to the output

  __device__ char* slabs_of(int batch, int tile) const {
    return slabs + (int64_t{batch} * column_tiles + tile) * tile_bytes;
  }
  __device__ float* partial_row(int batch, int split, int column) const {
    return partial + ((int64_t{batch} * splits + split) * columns + column) * partial_pitch;
  }
};

// The grid is [slice of a row's octets, row of x, batch]. Columns past the last stay unwritten: a column of B
// reaches no other column of the product.
template <class Format>
__global__ void __launch_bounds__(kSmallThreads) write_slabs_kernel(const __grid_constant__ WideCall call) {
  constexpr int kUnitOctets = Format::kInputs / 8;
  const int octet = blockIdx.x * kSmallThreads + threadIdx.x, m = blockIdx.y, batch = blockIdx.z;
  const int slot = octet / kUnitOctets * kUnitOctets + Format::slot_of(octet % kUnitOctets), round = slot / 4;
  wait_for_prior_kernels();
  let_next_kernel_start();  // Only now: wide_kernel reads the weights before its own wait
  if (octet >= call.chunks * kUnitOctets) return;

  Octet x = load_x(call, batch, m, octet);
  const int terms = terms_of(call);
  for (int column = m * terms; column < (m + 1) * terms; ++column) {
    char* slab =
        call.slabs_of(batch, column / call.tile_columns) + int64_t{round / 2} * call.tile_columns * 128;
    const uint4 term = take_term<Format>(x);
    const uint32_t pairs[] = {term.x, term.y, term.z, term.w};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      at<uint32_t>(slab + Slab::offset(column % call.tile_columns, round % 2 * 4 + i) + slot % 4 * 4) =
          pairs[i];
  }
}

template <class Format, int kBands>
class WideBlock {
  using Stream = WeightStream<typename Format::Words, kBands <= 4 ? TUNE_WSTAGES : 2, false>;

  // With registers to spare, a span is decoded while the one before is still being multiplied.
  static constexpr bool kOverlaps = kBands > TUNE_TWO&& Format::kInterleaved&& TUNE_OVERLAP;

  // A stage of x is 128 inputs, or a unit if that is shorter.
  static constexpr int kStageRounds = std::min(4, Format::kInputs / 32);
  static constexpr int kSpans = Format::kInputs / 32 / Format::kSpanRounds;
  static constexpr int kStagesPerUnit = Format::kInputs / 32 / kStageRounds;

  struct Barriers {
    Barrier full[kMaxSlabStages], free[kMaxSlabStages];
  };

  struct Turn {
    int step = 0, stage = 0, parity = 0;

    __device__ void advance(int stages) {
      ++step;
      if (++stage == stages) stage = 0, parity ^= 1;
    }
  };

 public:
  static constexpr int kStageBytes = kStageRounds * 32 * 2 * kBands * 8;
  static int shared_bytes(const WideCall& call, int slab_stages) {
    return slab_stages * kStageBytes + kWideWarps * Stream::kRingBytes + sizeof(Barriers) +
           2 * call.sides.window_bytes(kWideRows);
  }

  // Column tiles vary fastest, so that blocks that read the same weights run together.
  __device__ explicit WideBlock(const WideCall& call)
      : call_(call),
        column_tile_(blockIdx.x % call.column_tiles),
        first_row_(blockIdx.x / call.column_tiles * kWideRows),
        split_(blockIdx.y),
        batch_(blockIdx.z),
        chunks_(min(call.split_chunks, call.chunks - split_ * call.split_chunks)) {}

  __device__ void run() const {
    let_next_kernel_start();
    if (threadIdx.x < kMaxSlabStages) {
      barriers().full[threadIdx.x].init(kWarpSize);
      barriers().free[threadIdx.x].init(kWideWarps);
    }
    __syncthreads();
    multiply(warp_id());
  }

 private:
  __device__ int first_chunk() const { return split_ * call_.split_chunks; }
  __device__ char* stage(int index) const { return dynamic_shared() + index * kStageBytes; }
  __device__ char* ring(int warp) const { return stage(call_.slab_stages) + warp * Stream::kRingBytes; }
  __device__ Barriers& barriers() const { return at<Barriers>(ring(kWideWarps)); }

  __device__ void copy_slabs(int step, int into) const {
    if (step >= chunks_ * kStagesPerUnit) return;
    const int64_t offset = (int64_t{split_} * call_.split_chunks * kStagesPerUnit + step) * kStageBytes;
    copy_block_async(stage(into), call_.slabs_of(batch_, column_tile_) + offset, kStageBytes,
                     barriers().full[into]);
  }

  // Refills a stage that this warp left a while ago, so that it seldom has to wait for the others.
  __device__ void refill_behind(Turn now) const {
    const int lag = call_.slab_stages > 4 ? 2 : call_.slab_stages > 2;
    if (now.step < lag) return;
    const bool wraps = now.stage < lag;
    const int stage = now.stage - lag + (wraps ? call_.slab_stages : 0);
    barriers().free[stage].wait(now.parity ^ wraps);
    copy_slabs(now.step - lag + call_.slab_stages, stage);
  }

  // Each warp has two windows of scales, and fills one while it reads the other.
  __device__ ScaleWindow window_of(int warp, int chunk) const {
    const int index = 2 * warp + (chunk - first_chunk()) / kWindowUnits % 2;
    return {shared_address(&barriers() + 1) + index * call_.sides.window_bytes(kUnitRows), kUnitRows, batch_,
            first_row_ + warp * kUnitRows, chunk * Format::kInputs};
  }

  __device__ void request_window(int warp, int chunk) const {
    if (chunk >= first_chunk() + chunks_) return;
    const ScaleWindow window = window_of(warp, chunk);
    window.request(call_.sides, min(kUnitRows, call_.n - window.first_row), lane_id(), kWarpSize);
  }

  __device__ void multiply(int warp) const {
    const int first_row = first_row_ + warp * kUnitRows;
    int chunk = first_chunk();
    Stream stream(call_, {batch_, first_row, call_.n, chunk}, chunks_, shared_address(ring(warp)));
    request_window(warp, chunk);
    stream.start();
    if (warp == 0) {
      wait_for_prior_kernels();  // The other warps wait for the slabs, and so for this
      for (int step = 0; step < call_.slab_stages; ++step) copy_slabs(step, step);
    }
    PendingAffine pending[2];
    for (int half = 0; half < 2; ++half) {
      if (!call_.partial)
        pending[half].fetch(call_, batch_, min(first_row + quad_id() + 8 * half, call_.n - 1));
    }

    float sums[kBands][4] = {}, span_sums[kBands][4] = {};
    Turn turn;
    typename Format::ScaleRows scale_rows(call_.sides, window_of(warp, chunk), 0);
    stream.for_each([&](const typename Format::Words& words) {
      if ((chunk - first_chunk()) % kWindowUnits == 0) {
        scale_rows = {call_.sides, window_of(warp, chunk), 0};
        request_window(warp, chunk + kWindowUnits);
      }
      const typename Format::Scales scales(call_.sides, scale_rows, chunk);
      uint32_t a[2][2 * Format::kSpanRounds][4];
      float span_scales[2][2];
      const auto decode = [&](int index) {
        const typename Format::Span span(scales, index);
        span_scales[index % 2][0] = span.scale(0), span_scales[index % 2][1] = span.scale(1);
#pragma unroll
        for (int i = 0; i < Format::kSpanRounds; ++i) {
          decode_round(a[index % 2][2 * i], a[index % 2][2 * i + 1], span, words,
                       index * Format::kSpanRounds + i);
        }
      };
#pragma unroll
      for (int span = 0; span < kSpans; ++span) {
        const int round = span * Format::kSpanRounds % kStageRounds;
        if (span == 0 || !kOverlaps) decode(span);
        if (round == 0) barriers().full[turn.stage].wait(turn.parity);
        start_product<typename Format::Operand>(span_sums, a[span % 2], shared_address(stage(turn.stage)),
                                                2 * round);
        if (kOverlaps && span + 1 < kSpans) {
          decode(span + 1);
#pragma unroll
          for (int i = 0; i < 8 * Format::kSpanRounds; ++i)
            a[~span & 1][i / 4][i % 4] = pinned(a[~span & 1][i / 4][i % 4]);
        }
        finish_product(span_sums);
        if (round + Format::kSpanRounds == kStageRounds) {
          __syncwarp();
          if (lane_id() == 0) barriers().free[turn.stage].arrive();
          if (warp == 0) refill_behind(turn);
          turn.advance(call_.slab_stages);
        }
        add_span(sums, span_sums, span_scales[span % 2][0], span_scales[span % 2][1]);
      }
      ++chunk;
    });
#pragma unroll
    for (int half = 0; half < 2; ++half)
      write_sums(first_row + quad_id() + 8 * half, sums, half, pending[half]);
  }

  __device__ void write_sums(int n, const float (&sums)[kBands][4], int half,
                             const PendingAffine& pending) const {
    if (n >= call_.partial_pitch || (n >= call_.n && !call_.partial)) return;
    const int first_column = column_tile_ * kBands * 8 + 2 * quad_lane(),
              live_columns = call_.columns - first_column;
    const auto write_all = [&](auto* to, int64_t stride, auto convert) {
#pragma unroll
      for (int band = 0; band < kBands; ++band, to += 8 * stride) {
        if (8 * band < live_columns) to[0] = convert(sums[band][2 * half]);
        if (8 * band + 1 < live_columns) to[stride] = convert(sums[band][2 * half + 1]);
      }
    };
    if (call_.partial)
      return write_all(call_.partial_row(batch_, split_, first_column) + n, call_.partial_pitch,
                       [](float sum) { return sum; });
    const Affine affine = pending.get(call_);
    write_all(reinterpret_cast<uint16_t*>(row_at(call_.out, batch_, first_column)) + n, call_.out.stride[1],
              [&](float sum) { return static_cast<uint16_t>(pack(affine(sum), 0, call_.out.dtype)); });
  }

  const WideCall& call_;
  const int column_tile_, first_row_, split_, batch_, chunks_;
};

template <int kBands>
constexpr int kWideBlocksPerMultiprocessor = kBands <= TUNE_TWO ? 2 : 1;

template <class Format, int kBands>
__global__ void __launch_bounds__(kWideWarps* kWarpSize, kWideBlocksPerMultiprocessor<kBands>)
    wide_kernel(const __grid_constant__ WideCall call) {
  WideBlock<Format, kBands>(call).run();
}

// Adds up the splits of K, and the terms of an fp32 x.
void add_splits(const WideCall& call, const Gpu& gpu);

// The split of K that finishes soonest, with time counted in the units that one warp works through.
inline int choose_splits(int64_t tiles, int chunks, int slots) {
  constexpr int kBlockCost = 2, kAddCost = 2;
  int best = 1;
  int64_t best_cost = INT64_MAX;
  for (int splits = 1; splits <= std::min(chunks, 16); ++splits) {
    const int64_t waves = ceil_div<int64_t>(tiles * splits, slots);
    const int64_t cost = waves * (ceil_div(chunks, splits) + kBlockCost) + (splits > 1 ? kAddCost : 0);
    if (cost < best_cost) best = splits, best_cost = cost;
  }
  return best;
}

template <class Format, int kBands = 2>
void launch_wide(const Call& common, const Gpu& gpu) {
  // Longer inputs go in passes, which bounds the scratch memory.
  const int terms = terms_of(common),
            pass_rows = std::min(common.m, (common.batch_invariant ? 512 : 4096) / terms);
  WideCall call = {common};
  call.sides.size_windows(kWindowUnits * Format::kInputs);
  if constexpr (kBands < 16) {
    const bool fits = WideBlock<Format, 2 * kBands>::shared_bytes(call, 2) <= gpu.device.max_shared_bytes;
    if (pass_rows * terms > kBands * 8 && fits && kBands < tune("MAXBANDS", 16))
      return launch_wide<Format, 2 * kBands>(common, gpu);
  }
  using Block = WideBlock<Format, kBands>;
  constexpr int kResident = kWideBlocksPerMultiprocessor<kBands>;

  call.tile_columns = kBands * 8;
  call.tile_bytes = int64_t{call.chunks} * Format::kInputs * 2 * call.tile_columns;
  call.partial_pitch = round_up(call.n, 4);
  const int shared_budget = (gpu.device.max_shared_bytes - 1024) / kResident - Block::shared_bytes(call, 0);
  call.slab_stages = std::clamp(shared_budget / Block::kStageBytes, 2, tune("SLABS", kMaxSlabStages));

  // The splits set the order of the sums, so under batch_invariant they are those of a single row.
  const int row_tiles = ceil_div(call.n, kWideRows),
            column_tiles = ceil_div(pass_rows * terms, call.tile_columns);
  const int64_t tiles = int64_t{call.batches} * row_tiles;
  const int multiprocessors = gpu.device.multiprocessors;
  const int splits =
      call.batch_invariant
          ? choose_splits(tiles, call.chunks, multiprocessors * kWideBlocksPerMultiprocessor<2>)
          : choose_splits(tiles * column_tiles, call.chunks, multiprocessors * kResident);
  call.split_chunks = ceil_div(call.chunks, tune("SPLITS", splits));
  call.splits = ceil_div(call.chunks, call.split_chunks);

  const bool adds = call.splits > 1 || terms > 1 || call.out.dtype == DType::f32;
  const int64_t slab_bytes = int64_t{call.batches} * column_tiles * call.tile_bytes;
  const int64_t partials =
      adds ? int64_t{call.batches} * call.splits * pass_rows * terms * call.partial_pitch : 0;
  call.slabs = static_cast<char*>(gpu.scratch(slab_bytes + partials * sizeof(float)));
  if (adds) call.partial = reinterpret_cast<float*>(call.slabs + slab_bytes);

  for (int64_t first = 0; first < common.m; first += pass_rows) {
    call.m = static_cast<int>(std::min<int64_t>(pass_rows, common.m - first));
    call.x.data = row_at(common.x, 0, first);
    call.out.data = row_at(common.out, 0, first);
    if (call.x_scales.data) call.x_scales.data = &element_at(common.x_scales, 0, first, 0);
    call.columns = call.m * terms;
    call.column_tiles = ceil_div(call.columns, call.tile_columns);

    const dim3 by_row(ceil_div(call.chunks * Format::kInputs / 8, kSmallThreads), call.m, call.batches);
    launch<write_slabs_kernel<Format>>(gpu, {by_row, kSmallThreads}, call);
    launch<wide_kernel<Format, kBands>>(gpu,
                                        {dim3(row_tiles * call.column_tiles, call.splits, call.batches),
                                         kWideWarps * kWarpSize, Block::shared_bytes(call, call.slab_stages)},
                                        call);
    if (adds) add_splits(call, gpu);
  }
}

}  // namespace decodeops::gemv
