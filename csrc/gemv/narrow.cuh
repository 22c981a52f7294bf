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
#ifndef TUNE_WARPS
#define TUNE_WARPS 16
#endif
constexpr int kNarrowWarps = TUNE_WARPS;
constexpr int kNarrowStages = TUNE_STAGES;
constexpr int kMaxNarrowColumns = 16;

struct NarrowCall : Call {
  int columns = 0;  // Of the B operand
  int panel_rows = 0;
  Divisor warp_units;  // The length of a warp's run
  Divisor chunk_divisor, panel_divisor;
  // Shared memory holds the rings, x, the scales, the warps' sums and the rows' affine maps, in this order.
  static constexpr int kXOffset = kNarrowWarps * kNarrowStages * kUnitBytes;
  int x_pitch = 0, scales_offset = 0, sums_offset = 0, affine_offset = 0, shared_bytes = 0;

  void lay_out(int padded_k) {
    const int tiles = ceil_div(panel_rows, kUnitRows);
    x_pitch = padded_k * 2 + 64;  // Two columns that are read together share no bank
    scales_offset = kXOffset + columns * x_pitch;
    sums_offset = scales_offset + sides.window_bytes(tiles * kUnitRows);
    affine_offset = sums_offset + (kNarrowWarps + tiles) * columns * kUnitRows * 4;
    shared_bytes = affine_offset + panel_rows * sizeof(Affine);
  }
};

template <class Format, int kBands>
class NarrowBlock {
  static constexpr int kThreads = kNarrowWarps * kWarpSize;
  static constexpr int kUnitOctets = Format::kInputs / 8;
  static constexpr int kLandingOffset = NarrowCall::kXOffset;
  using Stream = WeightStream<typename Format::Words, kNarrowStages, true>;

 public:
  __device__ explicit NarrowBlock(const NarrowCall& call)
      : call_(call),
        batch_(blockIdx.y),
        first_row_(blockIdx.x * call.panel_rows),
        rows_(min(call.panel_rows, call.n - first_row_)) {}

  __device__ void run() const {
    const int warp = warp_id(), first_unit = warp * call_.warp_units.value;
    const int tile = call_.chunk_divisor.divide(first_unit), chunk = first_unit - tile * call_.chunks;
    const int units = min(call_.warp_units.value, ceil_div(rows_, kUnitRows) * call_.chunks - first_unit);
    Stream stream(call_, {batch_, first_row_ + tile * kUnitRows, first_row_ + rows_, chunk}, units,
                  shared_address(dynamic_shared()) + warp * Stream::kRingBytes);

    const ScaleWindow window = {shared_address(dynamic_shared()) + call_.scales_offset,
                                round_up(call_.panel_rows, kUnitRows), batch_, first_row_, 0};

    // Loads return in order, so x goes ahead of the weights unless they can leave before the wait.
    if (call_.constant_weights) {
      window.request(call_.sides, rows_, threadIdx.x, kThreads);
      stream.start();
    }
    const char* x = row_at(call_.x, batch_, 0) + threadIdx.x * 16;

    wait_for_prior_kernels();
    let_next_kernel_start();
    if (is_operand_already(call_)) request_x(x);
    if (!call_.constant_weights) window.request(call_.sides, rows_, threadIdx.x, kThreads);
    commit_copies();
    const bool has_affine = call_.alpha.data || call_.bias.data;
    PendingAffine pending;
    if (has_affine && int(threadIdx.x) < rows_) pending.fetch(call_, batch_, first_row_ + threadIdx.x);
    if (!call_.constant_weights) stream.start();
    const typename Format::ScaleRows scale_rows(call_.sides, window, tile * kUnitRows);
    call_.constant_weights ? wait_for_copies<0>() : wait_for_copies<kNarrowStages>();
    is_operand_already(call_) ? arrange_x() : convert_x();
    if (int(threadIdx.x) < rows_) affine(threadIdx.x) = pending.get(call_);
    __syncthreads();

    multiply(stream, scale_rows, warp + tile, chunk, units);
    __syncthreads();
    write_outputs();
  }

 private:
  // Of x's first column in shared memory. A thread's octets are kThreads apart, and so are their places.
  __device__ static uint32_t offset_of_octet(uint32_t octet) {
    return NarrowCall::kXOffset +
           (octet / kUnitOctets * kUnitOctets + Format::slot_of(octet % kUnitOctets)) * 16;
  }

  // Warps and row tiles both advance along the panel, so their sum numbers the pairs that meet.
  __device__ float* sums_at(int warp_plus_tile, int column) const {
    return reinterpret_cast<float*>(dynamic_shared() + call_.sums_offset) +
           (warp_plus_tile * call_.columns + column) * kUnitRows;
  }

  __device__ Affine& affine(int row) const {
    return at<Affine>(dynamic_shared() + call_.affine_offset + row * sizeof(Affine));
  }

  // Calls visit(m, bytes) for this thread's octets of x, `bytes` past the first one of their row.
  template <class Visit>
  __device__ void for_my_octets(Visit visit) const {
#pragma unroll 1
    for (uint32_t bytes = 0; bytes + threadIdx.x * 16 < call_.chunks * kUnitOctets * 16u;
         bytes += kThreads * 16) {
#pragma unroll 1
      for (int m = 0; m < call_.m; ++m) visit(m, bytes);
    }
  }

  // In its own order: a copy that scatters is cut into many small requests, and all blocks want these lines.
  __device__ void request_x(const char* x) const {
    for_my_octets([&](int m, uint32_t bytes) {
      copy_async<16>(
          shared_address(dynamic_shared()) + kLandingOffset + threadIdx.x * 16 + bytes + m * call_.x_pitch,
          x + bytes + m * call_.x.stride[1] * 2, bytes + threadIdx.x * 16 < 2u * call_.k);
    });
  }

  __device__ void arrange_x() const {
    const uint32_t offset = offset_of_octet(threadIdx.x);
    if constexpr (!Format::kInterleaved) return;
    for_my_octets([&](int m, uint32_t bytes) {
      char* slice = dynamic_shared() + bytes + m * call_.x_pitch;
      const uint4 octet = at<uint4>(slice + kLandingOffset + threadIdx.x * 16);
      __syncwarp();  // A warp has one unit's octets
      at<uint4>(slice + offset) = arrange<Format>(octet);
    });
  }

  __device__ void convert_x() const {
    const uint32_t offset = offset_of_octet(threadIdx.x);
    const int terms = terms_of(call_);
    for_my_octets([&](int m, uint32_t bytes) {
      Octet x = load_x(call_, batch_, m, bytes / 16 + threadIdx.x);
#pragma unroll 1
      for (int column = m * terms; column < (m + 1) * terms; ++column) {
        at<uint4>(dynamic_shared() + offset + bytes + column * call_.x_pitch) = take_term<Format>(x);
      }
    });
  }

  __device__ void multiply(Stream& stream, typename Format::ScaleRows scale_rows, int slot, int chunk,
                           int units) const {
    SharedAddress x[kBands];
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      // Spare columns repeat the last one, which shared memory broadcasts for free.
      const int column = min(8 * band + quad_id(), call_.columns - 1);
      x[band] = pinned(shared_address(dynamic_shared()) + offset_of_octet(0) + column * call_.x_pitch +
                       quad_lane() * 16);
    }
    float sums[kBands][4] = {};
    stream.for_each([&](const typename Format::Words& words) {
      const typename Format::Scales scales(call_.sides, scale_rows, chunk);
#pragma unroll
      for (int first = 0; first < kUnitOctets / 4; first += Format::kSpanRounds) {
        const typename Format::Span span(scales, first / Format::kSpanRounds);
        float span_sums[kBands][4] = {};
#pragma unroll
        for (int round = first; round < first + Format::kSpanRounds; ++round) {
          uint32_t a[2][4];
          decode_round(a[0], a[1], span, words, round);
#pragma unroll
          for (int band = 0; band < kBands; ++band) {
            const uint4 b = load_shared(x[band] + chunk * kUnitOctets * 16 + round * 64);
            mma<typename Format::Operand>(span_sums[band], a[0], b.x, b.y);
            mma<typename Format::Operand>(span_sums[band], a[1], b.z, b.w);
          }
        }
        add_span(sums, span_sums, span.scale(0), span.scale(1));
      }
      --units;
      if (++chunk == call_.chunks || units == 0) {
        hand_over(slot++, sums);
        scale_rows.next_tile(call_.sides);
        chunk = 0;
      }
    });
  }

  __device__ void hand_over(int slot, float (&sums)[kBands][4]) const {
#pragma unroll
    for (int i = 0; i < 4 * kBands; ++i) {
      const int column = i / 4 * 8 + 2 * quad_lane() + i % 2;
      if (column < call_.columns) sums_at(slot, column)[quad_id() + i % 4 / 2 * 8] = sums[i / 4][i % 4];
      sums[i / 4][i % 4] = 0;
    }
  }

  __device__ void write_outputs() const {
    const int terms = terms_of(call_);
#pragma unroll 1
    for (int i = threadIdx.x; i < call_.m * call_.panel_rows; i += kThreads) {
      const int m = call_.panel_divisor.divide(i);
      const uint32_t row = i - m * call_.panel_rows, tile = row / kUnitRows;
      if (int(row) >= rows_) continue;
      const int first_warp = call_.warp_units.divide(tile * call_.chunks);
      const int last_warp = call_.warp_units.divide((tile + 1) * call_.chunks - 1);
      float sum = 0;
#pragma unroll 1
      for (int column = m * terms; column < (m + 1) * terms; ++column) {
#pragma unroll 1
        for (int warp = first_warp; warp <= last_warp; warp += 8) {
#pragma unroll
          for (int j = 0; j < 8; ++j)
            sum += warp + j <= last_warp ? sums_at(warp + j + tile, column)[row % kUnitRows] : 0;
        }
      }
      store_output(call_, batch_, m, first_row_ + row, affine(row)(sum));
    }
  }

  const NarrowCall& call_;
  const int batch_, first_row_, rows_;
};

// With one band a block takes half of a multiprocessor's registers, so the next kernel can start beside it.
template <class Format, int kBands>
__global__ void __launch_bounds__(kNarrowWarps* kWarpSize, kBands == 1 ? 2 : 1)
    narrow_kernel(const __grid_constant__ NarrowCall call) {
  NarrowBlock<Format, kBands>(call).run();
}

// Returns false, and does nothing, if x does not fit.
template <class Format>
bool launch_narrow(const Call& common, const Gpu& gpu) {
  if (common.m > kMaxNarrowColumns / terms_of(common) || common.k > gpu.device.max_shared_bytes) return false;
  NarrowCall call;
  static_cast<Call&>(call) = common;
  call.columns = common.m * terms_of(common);
  call.chunk_divisor = Divisor(call.chunks);
  // Whole waves of blocks, and as few as keep a panel's scales and sums small.
  const int padded_k = call.chunks * Format::kInputs;
  call.sides.size_windows(padded_k);
  const int row_cost = call.sides.window_bytes(1) + 4 * call.columns;
  const int max_panel_rows =
      std::clamp(tune("PANEL", 64) * 1024 / row_cost, kUnitRows, kNarrowWarps * kWarpSize);
  const int wave = std::max(1, tune("OCC", 1) * gpu.device.multiprocessors / call.batches);
  call.panel_rows = std::max(kUnitRows, ceil_div(call.n, round_up(ceil_div(call.n, max_panel_rows), wave)));
  call.warp_units = Divisor(ceil_div(ceil_div(call.panel_rows, kUnitRows) * call.chunks, kNarrowWarps));
  call.panel_divisor = Divisor(call.panel_rows);
  call.lay_out(padded_k);
  if (call.shared_bytes > gpu.device.max_shared_bytes) return false;

  const LaunchShape shape = {dim3(ceil_div(call.n, call.panel_rows), call.batches), kNarrowWarps * kWarpSize,
                             call.shared_bytes};
  call.columns <= 8 ? launch<narrow_kernel<Format, 1>>(gpu, shape, call)
                    : launch<narrow_kernel<Format, 2>>(gpu, shape, call);
  return true;
}

}  // namespace decodeops::gemv
