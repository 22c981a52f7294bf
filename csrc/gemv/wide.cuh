// The kernels for many rows of x.
//
// A first kernel writes x out as slabs of B operands. In the second, a block multiplies 128 weight rows by up
// to 128 columns over a range of K: each of eight warps streams its own 16 rows, and they share the slabs.
// Where there are too few such blocks to fill the GPU, a cluster of them shares K.
#pragma once

#include <algorithm>

#include "device/launch.cuh"
#include "device/warpgroup.cuh"
#include "gemv/activations.cuh"
#include "gemv/output.cuh"
#include "gemv/stream.cuh"

namespace decodeops::gemv {

constexpr int kWideWarps = 8;
constexpr int kWideRows = kWideWarps * kUnitRows;
constexpr int kWindowUnits = 4;  // More than a ring holds, so a window of scales lands before it is needed
constexpr int kMaxSlabStages = 8;
constexpr int kBandBytes = 8 * kWideRows * sizeof(float);  // Of sums
constexpr int kSlabThreads = 256;

constexpr int wide_blocks_per_multiprocessor(int bands) { return bands <= 8 ? 2 : 1; }
constexpr int wide_ring_stages(int bands) { return bands <= 4 ? 3 : 2; }

struct WideCall : Call {
  int bands = 0;      // Of 8 columns, in a column tile
  int tile_rows = 0;  // Of x, in a column tile
  int column_tiles = 0;
  int first_m = 0;  // Of this pass
  int slab_stages = 0;
  int64_t tile_bytes = 0;  // Of the slabs of one column tile
  char* slabs = nullptr;   // [batch, column tile, slab]

  __device__ char* slabs_of(int batch, int tile) const {
    return slabs + (int64_t{batch} * column_tiles + tile) * tile_bytes;
  }
};

// Three terms get four columns, so that a row of x stays within two lanes.
__host__ __device__ inline int columns_per_row(const Call& call) { return call.terms == 1 ? 1 : 4; }

struct WideBarriers {
  Barrier full[kMaxSlabStages], free[kMaxSlabStages];
};

// A stage of x is 128 inputs, or a unit if that is shorter.
template <class Format>
constexpr int kStageInputs = std::min(128, Format::kInputs);

// Shared memory holds the stages of x, the rings, the barriers and the windows of scales, in this order.
// At the end the sums take their place.
template <class Format>
int wide_shared_bytes(const WideCall& call) {
  const int streaming = call.slab_stages * kStageInputs<Format> * 2 * 8 * call.bands +
                        kWideWarps * wide_ring_stages(call.bands) * kUnitBytes + sizeof(WideBarriers) +
                        2 * call.sides.window_bytes(kWideRows);
  return std::max<int>(streaming, round_up(call.bands, call.splits) * kBandBytes);
}

// The grid is [slice of a row's octets, row of x, batch]. Columns past the last stay unwritten: a column of B
// reaches no other column of the product.
template <class Format>
__global__ void __launch_bounds__(kSlabThreads) write_slabs_kernel(const __grid_constant__ WideCall call) {
  constexpr int kUnitOctets = Format::kInputs / 8;
  const int octet = blockIdx.x * kSlabThreads + threadIdx.x, m = blockIdx.y, batch = blockIdx.z;
  const int slot = octet / kUnitOctets * kUnitOctets + Format::slot_of(octet % kUnitOctets), round = slot / 4;
  wait_for_prior_kernels();
  let_next_kernel_start();  // Only now: wide_kernel reads the weights before its own wait
  if (octet >= call.chunks * kUnitOctets) return;

  char* slab = call.slabs_of(batch, m / call.tile_rows) + int64_t{round / 2} * 8 * call.bands * 128;
  const auto write = [&](int term, uint4 arranged) {
    const uint32_t pairs[] = {arranged.x, arranged.y, arranged.z, arranged.w};
    const int column = m % call.tile_rows * columns_per_row(call) + term;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      at<uint32_t>(slab + Slab::offset(column, round % 2 * 4 + i) + slot % 4 * 4) = pairs[i];
  };
  if (kTakesFp4<Format> && call.x.dtype == DType::e2m1x2) {
    Fp4Octet x;
    x.fetch(call, batch, call.first_m + m, octet);
    return write(0, x.arranged());
  }
  Octet x = load_x(call, batch, call.first_m + m, octet);
  for (int term = 0; term < call.terms; ++term) write(term, take_term<Format>(x));
}

template <class Format, int kBands>
class WideBlock {
  using Stream = WeightStream<typename Format::Words, wide_ring_stages(kBands), false>;

  // With registers to spare, a span is decoded while the one before is still being multiplied.
  static constexpr bool kOverlaps = wide_blocks_per_multiprocessor(kBands) == 1;

  static constexpr int kStageRounds = kStageInputs<Format> / 32;
  static constexpr int kStageBytes = kStageInputs<Format> * 2 * 8 * kBands;
  static constexpr int kSpans = Format::kInputs / 32 / Format::kSpanRounds;
  static constexpr int kStagesPerUnit = Format::kInputs / 32 / kStageRounds;

  struct Turn {
    int step = 0, stage = 0, parity = 0;

    __device__ void advance(int stages) {
      ++step;
      if (++stage == stages) stage = 0, parity ^= 1;
    }
  };

 public:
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
  __device__ WideBarriers& barriers() const { return at<WideBarriers>(ring(kWideWarps)); }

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
    Stream stream(call_, {batch_, first_row, call_.n, chunk}, chunks_, 0, shared_address(ring(warp)));
    request_window(warp, chunk);
    stream.start();
    if (warp == 0) {
      wait_for_prior_kernels();  // The other warps wait for the slabs, and so for this
      for (int step = 0; step < call_.slab_stages; ++step) copy_slabs(step, step);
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
    write_outputs(sums, warp);
  }

  // Band b goes to block b mod splits of the cluster. There, each thread adds up and writes what the threads
  // of its own number held.
  __device__ void write_outputs(const float (&sums)[kBands][4], int warp) const {
    const int n = first_row_ + warp * kUnitRows + quad_id();
    PendingAffine pending[2];
    for (int half = 0; half < 2; ++half) pending[half].fetch(call_, batch_, min(n + 8 * half, call_.n - 1));

    char* const mine = dynamic_shared() + threadIdx.x * sizeof(float4);  // [band / splits, split]
    const auto band_sums = [&](int band) {
      return float4{sums[band][0], sums[band][1], sums[band][2], sums[band][3]};
    };
    if (call_.splits == 1) {
      __syncthreads();
#pragma unroll
      for (int band = 0; band < kBands; ++band) at<float4>(mine + band * kBandBytes) = band_sums(band);
    } else {
      meet_cluster();
#pragma unroll
      for (int band = 0, owner = 0; band < kBands;
           ++band, owner = owner + 1 == call_.splits ? 0 : owner + 1) {
        store_to_block(shared_address(mine) + (band - owner + split_) * kBandBytes, owner, band_sums(band));
      }
      sync_cluster();
    }

    const Affine affine[] = {pending[0].get(call_), pending[1].get(call_)};
    const bool is_live[] = {n < call_.n, n + 8 < call_.n};
    const int first_m = column_tile_ * call_.tile_rows, rows = call_.m - first_m;
    const int64_t origin = output_index(call_, batch_, call_.first_m + first_m, n);
    const auto for_my_bands = [&](auto write) {
#pragma unroll 2
      for (int band = split_; band < kBands; band += call_.splits) {
        const char* parts = mine + (band - split_) * kBandBytes;
        float4 sum = at<float4>(parts);
        add_each<4>(sum, call_.splits - 1, [&](int i) { return at<float4>(parts + (i + 1) * kBandBytes); });
        write(8 * band + 2 * quad_lane(), sum);
      }
    };
    const auto write_row = [&](auto* out, int m, float upper, float lower) {
      out += origin + int64_t{m} * call_.n;
      if (m < rows && is_live[0]) out[0] = affine[0](upper);
      if (m < rows && is_live[1]) out[8] = affine[1](lower);
    };
    const auto write_as = [&](auto* out) {
      if (call_.terms == 1) {
        return for_my_bands(
            [&](int m, float4 sum) { write_row(out, m, sum.x, sum.z), write_row(out, m + 1, sum.y, sum.w); });
      }
      for_my_bands([&](int column, float4 sum) {
        const bool has_two = column % 4 == 0;
        const float upper = sum_lanes<1, 2>(has_two ? sum.x + sum.y : sum.x),
                    lower = sum_lanes<1, 2>(has_two ? sum.z + sum.w : sum.z);
        if (has_two) write_row(out, column / 4, upper, lower);
      });
    };
    switch (call_.out.dtype) {
      case DType::f16: return write_as(static_cast<half*>(call_.out.data));
      case DType::bf16: return write_as(static_cast<bfloat16*>(call_.out.data));
      default: return write_as(static_cast<float*>(call_.out.data));
    }
  }

  const WideCall& call_;
  const int column_tile_, first_row_, split_, batch_, chunks_;
};

template <class Format, int kBands>
__global__ void __launch_bounds__(kWideWarps* kWarpSize, wide_blocks_per_multiprocessor(kBands))
    wide_kernel(const __grid_constant__ WideCall call) {
  WideBlock<Format, kBands>(call).run();
}

// The tiles and splits that should finish soonest. Its `m` is the number of rows in one pass.
WideCall plan_wide(const Call& call, int unit_inputs, int (*shared_bytes)(const WideCall&),
                   const DeviceFacts& device);

template <class Format>
void launch_wide(const Call& whole, const Gpu& gpu) {
  WideCall call = plan_wide(whole, Format::kInputs, wide_shared_bytes<Format>, gpu.device);
  call.slabs = static_cast<char*>(gpu.scratch(int64_t{call.batches} * call.column_tiles * call.tile_bytes));
  for (int left = whole.m; left > 0; left -= call.m) {
    call.first_m = whole.m - left;
    call.m = std::min(call.m, left);
    call.column_tiles = ceil_div(call.m, call.tile_rows);

    const dim3 by_row(ceil_div(call.chunks * Format::kInputs / 8, kSlabThreads), call.m, call.batches);
    launch<write_slabs_kernel<Format>>(gpu, {by_row, kSlabThreads}, call);
    const LaunchShape shape = {
        dim3(ceil_div(call.n, kWideRows) * call.column_tiles, call.splits, call.batches),
        kWideWarps * kWarpSize, wide_shared_bytes<Format>(call), call.splits};
    switch (call.bands) {
      case 2: launch<wide_kernel<Format, 2>>(gpu, shape, call); break;
      case 4: launch<wide_kernel<Format, 4>>(gpu, shape, call); break;
      case 8: launch<wide_kernel<Format, 8>>(gpu, shape, call); break;
      default: launch<wide_kernel<Format, 16>>(gpu, shape, call);
    }
  }
}

}  // namespace decodeops::gemv
