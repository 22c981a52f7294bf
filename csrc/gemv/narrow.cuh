// The kernel for few rows of x: one launch, with all of x in each block's shared memory.
//
// A block takes a panel of weight rows. Its warps take equal runs of the panel's units, and never wait for
// one another until they add up their sums at the end.
#pragma once

#include <algorithm>

#include "device/launch.cuh"
#include "gemv/activations.cuh"
#include "gemv/stream.cuh"

namespace decodeops::gemv {

#ifndef TUNE_STAGES
#define TUNE_STAGES 2
#endif
constexpr int kNarrowWarps = 16;
constexpr int kNarrowStages = TUNE_STAGES;
constexpr int kMaxNarrowColumns = 16;

template <class Format>
struct NarrowCall : Call<Format> {
  int columns = 0;  // Of the B operand
  int panel_rows = 0;
  Divisor warp_units;  // The length of a warp's run
  Divisor chunk_divisor;
  int head = 0, trigger = 0, early = 0;

  // Shared memory holds the rings, x, the warps' sums and the rows' affine maps, in this order.
  __host__ __device__ int x_pitch() const {
    return this->chunks * Format::kInputs * 2 + 64;
  }  // Off the banks of the last
  __host__ __device__ int x_offset() const { return kNarrowWarps * kNarrowStages * kUnitBytes; }
  __host__ __device__ int sums_offset() const { return x_offset() + columns * x_pitch(); }
  __host__ __device__ int affine_offset() const {
    return sums_offset() + (kNarrowWarps + ceil_div(panel_rows, kUnitRows)) * columns * kUnitRows * 4;
  }
  int shared_bytes() const { return affine_offset() + panel_rows * sizeof(Affine); }
};

template <class Format, int kBands>
class NarrowBlock {
  static constexpr int kThreads = kNarrowWarps * kWarpSize;
  static constexpr int kUnitOctets = Format::kInputs / 8;
  using Stream = WeightStream<Format, kNarrowStages>;

 public:
  __device__ explicit NarrowBlock(const NarrowCall<Format>& call)
      : call_(call),
        batch_(blockIdx.y),
        first_row_(blockIdx.x * call.panel_rows),
        rows_(min(call.panel_rows, call.n - first_row_)) {}

  __device__ void run() const {
    const int warp = warp_id(), first_unit = warp * call_.warp_units.value;
    const int tile = call_.chunk_divisor.divide(first_unit);
    Stream stream(
        call_, {batch_, first_row_ + tile * kUnitRows, first_row_ + rows_, first_unit - tile * call_.chunks},
        min(call_.warp_units.value, ceil_div(rows_, kUnitRows) * call_.chunks - first_unit),
        dynamic_shared() + warp * Stream::kRingBytes);

    if (call_.early) let_next_kernel_start();
    if (call_.constant_weights) stream.start();
    stream.prefetch(call_.head);
    wait_for_prior_kernels();
    if (stream.left() <= call_.trigger) let_next_kernel_start();
    request_x();
    if (!call_.constant_weights) stream.start();
    for (int row = threadIdx.x; row < rows_; row += kThreads) {
      affine(row) = load_affine<Format>(call_, batch_, first_row_ + row);
    }
    call_.constant_weights ? wait_for_copies<0>() : wait_for_copies<kNarrowStages>();
    arrange_x();
    __syncthreads();

    for (int slot = warp + tile; stream.left() > 0; ++slot) {
      float sums[kBands][4] = {};
      do {
        const int chunk = stream.place().chunk;
        multiply(stream.take(), chunk, sums);
        if (stream.left() == call_.trigger) let_next_kernel_start();
      } while (stream.left() > 0 && stream.place().chunk != 0);
      share_sums(slot, sums);
    }
    __syncthreads();
    write_outputs();
  }

 private:
  __device__ char* x_at(int column, int octet) const {
    const int slot = octet / kUnitOctets * kUnitOctets + Format::slot_of(octet % kUnitOctets);
    return dynamic_shared() + call_.x_offset() + column * call_.x_pitch() + slot * 16;
  }

  // Warps and row tiles both advance along the panel, so their sum numbers the pairs that meet.
  __device__ float& sum_at(int warp_plus_tile, int column, int row) const {
    return at<float>(dynamic_shared() + call_.sums_offset() +
                     ((warp_plus_tile * call_.columns + column) * kUnitRows + row) * 4);
  }

  __device__ Affine& affine(int row) const {
    return at<Affine>(dynamic_shared() + call_.affine_offset() + row * sizeof(Affine));
  }

  template <class Visit>
  __device__ void for_my_octets(Visit visit) const {
#pragma unroll 1
    for (int m = 0; m < call_.m; ++m) {
#pragma unroll 1
      for (uint32_t octet = threadIdx.x; octet < uint32_t(call_.chunks * kUnitOctets); octet += kThreads)
        visit(m, octet);
    }
  }

  __device__ void request_x() const {
    if (is_operand_already(call_)) {
      for_my_octets([&](int m, int octet) {
        copy_async<16>(x_at(m, octet), row_at(call_.x, batch_, m) + octet * 16, 8 * octet < call_.k ? 16 : 0);
      });
    }
    commit_copies();
  }

  __device__ void arrange_x() const {
    if (is_operand_already(call_)) {
      if constexpr (!Format::kInterleaved) return;
      for_my_octets(
          [&](int m, int octet) { at<uint4>(x_at(m, octet)) = arrange<Format>(at<uint4>(x_at(m, octet))); });
    } else {
      const int terms = terms_of(call_);
      for_my_octets([&](int m, int octet) {
        Octet x = load_x(call_, batch_, m, octet);
#pragma unroll 1
        for (int term = 0; term < terms; ++term)
          at<uint4>(x_at(m * terms + term, octet)) = take_term<Format>(x);
      });
    }
  }

  __device__ void multiply(const Unit<Format>& unit, int chunk, float (&sums)[kBands][4]) const {
    const char* x[kBands];
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      // Spare columns repeat the last one, which shared memory broadcasts for free.
      x[band] =
          x_at(min(8 * band + quad_id(), call_.columns - 1), 0) + (chunk * kUnitOctets + quad_lane()) * 16;
    }
#pragma unroll
    for (int first = 0; first < kUnitOctets / 4; first += Format::kSpanRounds) {
      const typename Format::Span span(call_.format, unit.scales, first / Format::kSpanRounds);
      float span_sums[kBands][4] = {};
#pragma unroll
      for (int round = first; round < first + Format::kSpanRounds; ++round) {
        uint32_t a[2][4];
        decode_round(a[0], a[1], span, unit.words, round);
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          const uint4 b = at<uint4>(x[band] + round * 64);
          mma<typename Format::Operand>(span_sums[band], a[0], b.x, b.y);
          mma<typename Format::Operand>(span_sums[band], a[1], b.z, b.w);
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * kBands; ++i) {
        sums[i / 4][i % 4] = fmaf(span_sums[i / 4][i % 4], span.scale(i % 4 / 2), sums[i / 4][i % 4]);
      }
    }
  }

  __device__ void share_sums(int slot, const float (&sums)[kBands][4]) const {
#pragma unroll
    for (int i = 0; i < 4 * kBands; ++i) {
      const int column = i / 4 * 8 + 2 * quad_lane() + i % 2;
      if (column < call_.columns) sum_at(slot, column, quad_id() + i % 4 / 2 * 8) = sums[i / 4][i % 4];
    }
  }

  // A half warp to a tile of rows and a row of x.
  __device__ void write_outputs() const {
    const int terms = terms_of(call_), row_in_tile = threadIdx.x % kUnitRows;
    const int m = threadIdx.x / kUnitRows % (8 * kBands);
    if (m >= call_.m) return;
#pragma unroll 1
    for (int tile = threadIdx.x / kUnitRows / (8 * kBands); tile * kUnitRows + row_in_tile < rows_;
         tile += kThreads / kUnitRows / (8 * kBands)) {
      const int first_warp = call_.warp_units.divide(tile * call_.chunks);
      const int last_warp = call_.warp_units.divide((tile + 1) * call_.chunks - 1);
      float sum = 0;
#pragma unroll 1
      for (int column = m * terms; column < (m + 1) * terms; ++column) {
#pragma unroll 4
        for (int warp = first_warp; warp <= last_warp; ++warp)
          sum += sum_at(warp + tile, column, row_in_tile);
      }
      const int row = tile * kUnitRows + row_in_tile;
      store_output(call_, batch_, m, first_row_ + row, affine(row)(sum));
    }
  }

  const NarrowCall<Format>& call_;
  const int batch_, first_row_, rows_;
};

// With one band a block takes half of a multiprocessor's registers, so the next kernel can start beside it.
template <class Format, int kBands>
__global__ void __launch_bounds__(kNarrowWarps* kWarpSize, kBands == 1 ? 2 : 1)
    narrow_kernel(const __grid_constant__ NarrowCall<Format> call) {
  NarrowBlock<Format, kBands>(call).run();
}

// Returns false, and does nothing, if x does not fit.
template <class Format>
bool launch_narrow(const Call<Format>& common, const Gpu& gpu) {
  if (common.m > kMaxNarrowColumns / terms_of(common)) return false;
  NarrowCall<Format> call;
  static_cast<Call<Format>&>(call) = common;
  call.columns = common.m * terms_of(common);
  call.chunk_divisor = Divisor(call.chunks);
  call.head = tune("HEAD", 4), call.trigger = tune("TRIGGER", 1000), call.early = tune("EARLY", 0);

  // Whole waves of blocks, and as few as keep a panel's sums small.
  const int max_panel_rows = 4096 / call.columns;
  const int wave = std::max(1, tune("OCC", 1) * gpu.device.multiprocessors / call.batches);
  call.panel_rows = std::max(kUnitRows, ceil_div(call.n, round_up(ceil_div(call.n, max_panel_rows), wave)));
  call.warp_units = Divisor(ceil_div(ceil_div(call.panel_rows, kUnitRows) * call.chunks, kNarrowWarps));
  if (call.shared_bytes() > gpu.device.max_shared_bytes) return false;

  const LaunchShape shape = {dim3(ceil_div(call.n, call.panel_rows), call.batches), kNarrowWarps * kWarpSize,
                             call.shared_bytes()};
  call.columns <= 8 ? launch<narrow_kernel<Format, 1>>(gpu, shape, call)
                    : launch<narrow_kernel<Format, 2>>(gpu, shape, call);
  return true;
}

}  // namespace decodeops::gemv
