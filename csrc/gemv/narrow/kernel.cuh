// The kernel for few rows of x, which each block keeps whole in shared memory.
//
// A block takes a panel of weight rows. Its warps take equal runs of the panel's units, and never wait for
// one another until they add up their sums at the end. Where x is too large for that, a cluster of blocks
// shares K.
#pragma once

#include "core/early_start.h"
#include "device/launch.cuh"
#include "device/logistic.cuh"
#include "gemv/narrow/residual.cuh"
#include "gemv/narrow/table.cuh"
#include "gemv/narrow/x.cuh"
#include "gemv/output.cuh"
#include "gemv/places.cuh"
#include "gemv/stream.cuh"

namespace decodeops::gemv {

// The grid is [panel, split, batch].
template <class Format, int kBands, bool kLean>
class NarrowBlock {
  static constexpr int kStages = narrow_format<Format>().stages(kBands);
  static constexpr int kLaneBytes = narrow_format<Format>().lane_bytes;
  static constexpr bool kTakesOnlyOperands = kLean || kBands > 1 || kIsBlockScaled<Format>;
  using Stream = WeightStream<typename Format::Words, kStages, true>;
  using ScaleRows = typename Format::ScaleRows;

 public:
  __device__ explicit NarrowBlock(const NarrowCall& call)
      : call_(call),
        batch_(blockIdx.z),
        first_chunk_(split() * call.split_chunks),
        first_row_(blockIdx.x * call.panel_rows),
        rows_(min(call.panel_rows, call.n - first_row_)) {}

  __device__ void run() const {
    const int warp = warp_id(), thread = threadIdx.x, first_unit = warp * call_.warp_units.value;
    const int tile = call_.chunk_divisor.divide(first_unit), chunk = first_unit - tile * call_.split_chunks;
    const int units =
        min(call_.warp_units.value, ceil_div(rows_, kUnitRows) * call_.split_chunks - first_unit);
    Stream stream(call_, {batch_, first_row_ + tile * kUnitRows, first_row_ + rows_, first_chunk_ + chunk},
                  units, first_chunk_ + call_.split_chunks,
                  shared_address(dynamic_shared()) + warp * Stream::kRingBytes);
    const ScaleWindow window = {shared_address(dynamic_shared()) + call_.scales_offset,
                                round_up(call_.panel_rows, kUnitRows), batch_, first_row_,
                                first_chunk_ * Format::kInputs};
    XLoader<Format, kTakesOnlyOperands> x(call_, batch_, first_chunk_ * Format::kInputs, warp);

    // Loads return in order, so x goes ahead of all weights but those that can leave before the wait. The
    // second stage is always kept back, so that memory has work while x is on its way.
    if (call_.constant_weights) {
      window.request(call_.sides, rows_, thread, kNarrowThreads);
      stream.start(0, 1);
    }
    if (kBands == 1 && call_.has_head_start) {  // Two bands are busy enough with their x
      if (!call_.constant_weights) stream.prefetch();
      warm_parameters(call_);
    }
    wait_for_prior_kernels();
    if (kBands > 1 || call_.constant_weights) let_next_kernel_start();
    // The table's requests take too long to keep all the weights behind them.
    if (kIsBlockScaled<Format> && !call_.constant_weights) stream.start(0, 1);
    x.request();
    if (kIsBlockScaled<Format>) ScaleTable::request(call_, batch_, first_row_, first_chunk_, warp);
    if (call_.residual_bytes) PanelResidual(call_, first_row_).request(warp);
    if (!call_.constant_weights) window.request(call_.sides, rows_, thread, kNarrowThreads);
    commit_copies();
    PendingAffine pending;
    if (thread < rows_) pending.fetch(call_, batch_, first_row_ + thread);
    stream.start(kIsBlockScaled<Format> ? 1 : call_.constant_weights, kStages);
    const ScaleRows scale_rows(call_.sides, window, tile * kUnitRows);

    kIsBlockScaled<Format> || call_.constant_weights ? wait_for_copies<kStages - 1>()
                                                     : wait_for_copies<kStages>();
    if (kBands == 1) let_next_kernel_start();  // Any sooner, its prefetch would delay our x
    if constexpr (!kKeepsByteX<Format>) x.arrange_for_format();
    if (thread < rows_) affine(thread) = pending.get(call_, call_.output_scale);
    __syncthreads();

    multiply(stream, scale_rows, ScaleTable(call_, first_row_, tile), warp + tile, chunk);
    write_outputs();
    if (splits() > 1) meet_cluster();  // Shared memory must outlast its readers
  }

 private:
  __device__ static int split() { return kLean ? 0 : blockIdx.y; }
  __device__ int splits() const { return kLean ? 1 : call_.splits; }
  __device__ int terms() const { return kTakesOnlyOperands ? 1 : call_.terms; }

  // Warps and row tiles both advance along the panel, so their sum numbers the pairs that meet.
  __device__ float* sums_at(int warp_plus_tile, int column) const {
    return reinterpret_cast<float*>(dynamic_shared() + call_.sums_offset) +
           (warp_plus_tile * call_.columns + column) * kUnitRows;
  }

  __device__ Affine& affine(int row) const {
    return at<Affine>(dynamic_shared() + call_.affine_offset + row * sizeof(Affine));
  }

  __device__ void multiply(Stream& stream, ScaleRows scale_rows, ScaleTable table, int slot,
                           int chunk) const {
    SharedAddress x[kBands];
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      // Spare columns repeat the last one, which shared memory broadcasts for free.
      const int column = min(8 * band + quad_id(), call_.columns - 1);
      x[band] = pinned(shared_address(dynamic_shared()) + call_.x_offset + column * call_.x_pitch +
                       quad_lane() * kLaneBytes);
    }
    float sums[kBands][4] = {};
    stream.for_each([&](const typename Format::Words& words) {
      const typename Format::Scales scales(call_.sides, scale_rows, first_chunk_ + chunk);
      if constexpr (kIsBlockScaled<Format>) {
        float unit_sums[kBands][4] = {};
        add_unit(unit_sums, words, scales, x, chunk);
        table.add_scaled(sums, unit_sums, chunk);
      } else {
        add_unit(sums, words, scales, x, chunk);
      }
      if (++chunk == call_.split_chunks || stream.is_at_last()) {
        hand_over(slot++, sums);
        scale_rows.next_tile(call_.sides);
        table.next_tile();
        chunk = 0;
      }
    });
  }

  __device__ static void add_unit(float (&sums)[kBands][4], const typename Format::Words& words,
                                  const typename Format::Scales& scales, const SharedAddress (&x)[kBands],
                                  int chunk) {
    if constexpr (kKeepsByteX<Format>) {
      SharedAddress unit_x[kBands];
#pragma unroll
      for (int band = 0; band < kBands; ++band) unit_x[band] = x[band] + chunk * Format::kInputs;
      Format::add_unit(sums, words, scales, unit_x);
    } else {
      float span_sums[kBands][4] = {};
#pragma unroll
      for (int first = 0; first < Format::kInputs / 32; first += Format::kSpanRounds) {
        const typename Format::Span span(scales, first / Format::kSpanRounds);
#pragma unroll
        for (int round = first; round < first + Format::kSpanRounds; ++round) {
          uint32_t a[2][4];
          decode_round(a[0], a[1], span, words, round);
#pragma unroll
          for (int band = 0; band < kBands; ++band) {
            const uint4 b = load_shared(x[band] + chunk * Format::kInputs * 2 + round * 64);
            mma<typename Format::Operand>(span_sums[band], a[0], b.x, b.y);
            mma<typename Format::Operand>(span_sums[band], a[1], b.z, b.w);
          }
        }
        // FP4 has no scale left to apply, so its spans share a sum and spare four registers.
        if (Format::kIsFp4 && first == 0) continue;
        add_span(sums, span_sums, span.scale(0), span.scale(1));
        memset(span_sums, 0, sizeof(span_sums));
      }
    }
  }

  __device__ void hand_over(int slot, float (&sums)[kBands][4]) const {
    float* mine = sums_at(slot, 2 * quad_lane()) + quad_id();
#pragma unroll
    for (int i = 0; i < 4 * kBands; ++i) {
      const int column = i / 4 * 8 + i % 2;
      if (2 * quad_lane() + column < call_.columns)
        mine[column * kUnitRows + i % 4 / 2 * 8] = sums[i / 4][i % 4];
      sums[i / 4][i % 4] = 0;
    }
  }

  // Four neighbouring outputs, and where their parts are.
  struct Outputs {
    int live = 0;  // How many exist; negative once the block has no more
    SharedAddress parts = 0;
    int warps = 0;
    int64_t index = 0;
    Affine affine[4] = {};
    SharedAddress residual = 0;
  };

  // The blocks that share K take turns at the rows of x.
  __device__ Outputs find_outputs(int number) const {
    const int turn = call_.panel_quads.divide(number), m = turn * splits() + split();
    const uint32_t row = 4 * (number - turn * call_.panel_quads.value), tile = row / kUnitRows;
    if (m >= call_.m) return {-1};
    // Worked out afresh, which spares the main loop two registers.
    const int first_row = pinned(blockIdx.x) * call_.panel_rows,
              rows = min(call_.panel_rows, call_.n - first_row);
    const int first_warp = call_.warp_units.divide(tile * call_.split_chunks);
    return {max(0, rows - static_cast<int>(row)),
            shared_address(sums_at(first_warp + tile, m * terms()) + row % kUnitRows),
            call_.warp_units.divide((tile + 1) * call_.split_chunks - 1) - first_warp + 1,
            output_index(call_, batch_, m, first_row + row),
            {affine(row), affine(row + 1), affine(row + 2), affine(row + 3)},
            call_.residual_bytes ? PanelResidual(call_, first_row).address(m, row) : 0};
  }

  __device__ void write_outputs() const {
    // Most warps have time to spare before the barrier. Pinning keeps this work out of the main loop's
    // registers.
    Outputs outputs = find_outputs(pinned(threadIdx.x));
    splits() == 1 ? __syncthreads() : sync_cluster();
#pragma unroll 1
    for (int next = threadIdx.x + kNarrowThreads; outputs.live >= 0; next += kNarrowThreads) {
      if (outputs.live > 0) store(outputs, add_parts(outputs));
      outputs = find_outputs(next);
    }
  }

  __device__ float4 add_parts(const Outputs& outputs) const {
    constexpr int kColumnBytes = kUnitRows * sizeof(float);
    const int pitch = call_.columns * kColumnBytes;
    float4 sum = {};
#pragma unroll 1
    for (SharedAddress first = outputs.parts; first < outputs.parts + terms() * kColumnBytes;
         first += kColumnBytes) {
      if (splits() == 1) {
        add_each<4>(sum, outputs.warps, [&](int warp) { return load_shared<float4>(first + warp * pitch); });
      } else {
        add_each<8>(sum, outputs.warps * splits(), [&](int i) {
          const int warp = call_.split_divisor.divide(i);
          return load_from_block(first + warp * pitch, i - warp * splits());
        });
      }
    }
    return sum;
  }

  __device__ void store(Outputs to, float4 sum) const {
    float4 values = {to.affine[0](sum.x), to.affine[1](sum.y), to.affine[2](sum.z), to.affine[3](sum.w)};
    const DType dtype = call_.out.dtype;
    if (call_.fuses_outputs) {
      if (call_.gated) {
        values = {silu(values.x) * values.y, silu(values.z) * values.w, 0, 0};
        to.live = min(to.live, 4) >> 1, to.index >>= 1;
      }
      if (call_.residual_bytes) values = values + PanelResidual::load(to.residual, dtype);
    }
    const float out[] = {values.x, values.y, values.z, values.w};
    if (to.live >= 4 && to.index % 4 == 0 && dtype != DType::f32) {
      at<uint2>(static_cast<uint16_t*>(call_.out.data) + to.index) = {pack(out[0], out[1], dtype),
                                                                      pack(out[2], out[3], dtype)};
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i < to.live) store_float(call_.out.data, to.index + i, dtype, out[i]);
      }
    }
  }

  const NarrowCall& call_;
  const int batch_, first_chunk_, first_row_, rows_;
};

// With one band a block takes half of a multiprocessor's registers, so the next kernel can start beside it.
template <class Format, int kBands, bool kLean>
__global__ void __launch_bounds__(kNarrowThreads, kBands == 1 && kIsHopper ? 2 : 1)
    narrow_kernel(const __grid_constant__ NarrowCall call) {
  NarrowBlock<Format, kBands, kLean>(call).run();
}

template <class Format>
void launch_narrow(NarrowCall call, const Gpu& gpu) {
  call.has_head_start = gpu.device.dependent_launch && should_start_early(gpu.stream);
  const dim3 grid(ceil_div(call.n, call.panel_rows), call.splits, call.batches);
  const LaunchShape shape = kept_alone({grid, kNarrowThreads, call.shared_bytes, call.splits}, gpu.device);
  if constexpr (narrow_format<Format>().most_columns() > 8) {
    if (call.columns > 8) return launch<narrow_kernel<Format, 2, false>>(gpu, shape, call);
  }
  // Block-scaled formats have little code to leave out, and small groups are bound by arithmetic anyway.
  if constexpr (!kIsBlockScaled<Format>) {
    if (call.is_lean()) return launch<narrow_kernel<Format, 1, (Format::kSpanRounds > 1)>>(gpu, shape, call);
  }
  launch<narrow_kernel<Format, 1, false>>(gpu, shape, call);
}

}  // namespace decodeops::gemv
