// The kernel for many rows of x.
//
// Each of a block's eight warps streams its own 16 rows of weights, and multiplies them by a tile of up to
// 128 columns of x. Where that makes too few blocks to fill the GPU, K is cut into parts: among the blocks
// of a cluster, and between two teams of four warps within a block.
#pragma once

#include "device/launch.cuh"
#include "gemv/output.cuh"
#include "gemv/stream.cuh"
#include "gemv/wide/fusions.cuh"
#include "gemv/wide/ring.cuh"
#include "gemv/wide/scales.cuh"
#include "gemv/wide/slabs.cuh"

namespace decodeops::gemv {

constexpr int kWideWarps = 8;
constexpr int kWideThreads = kWideWarps * kWarpSize;
constexpr int kWindowUnits = 4;  // More than a ring holds, so a window of scales lands before it is needed

// What the shape of a launch depends on. Short spans have more scales, which take registers and shared
// memory.
struct WideFormat {
  int unit_inputs, stage_inputs;
  bool has_short_spans, is_block_scaled;

  // Block-scaled formats hand many rows to torch sooner, and have only the tiles that suit the rest.
  constexpr int least_bands() const { return is_block_scaled ? 4 : 2; }
  constexpr int most_bands() const { return is_block_scaled ? 8 : 16; }
  constexpr int stage_bytes(int bands) const {
    return stage_inputs * 2 * 8 * bands + (is_block_scaled ? kStageScaleBytes : 0);
  }

  // Whether two blocks fit in a multiprocessor's registers.
  constexpr bool fits_twice(int bands) const { return bands <= (has_short_spans ? 4 : 8); }
  constexpr int ring_stages(int bands) const {
    return is_block_scaled ? 4 : bands <= 4 && !has_short_spans ? 3 : 2;
  }
};

template <class Format>
constexpr WideFormat kWideFormat = {Format::kInputs, kStageInputs<Format>, Format::kSpanRounds == 1,
                                    kIsBlockScaled<Format>};

struct WideCall : SlabCall {
  int teams_log2 = 0;
  // Shared memory holds the teams' stages of x, whose place the sums take at the end, and then the rings, the
  // barriers and the windows of scales.
  int rings_offset = 0, shared_bytes = 0;

  __host__ __device__ int parts() const { return splits << teams_log2; }  // Each has split_chunks units
  __host__ __device__ int block_rows() const { return kWideWarps * kUnitRows >> teams_log2; }
};

// The grid is [row tile and column tile, split, batch]. Column tiles vary fastest, so that blocks that read
// the same weights run together.
template <class Format, int kBands>
class WideBlock {
  static constexpr int kStageRounds = kStageInputs<Format> / 32,
                       kStagesPerUnit = Format::kInputs / kStageInputs<Format>;
  static constexpr int kStageBytes = kWideFormat<Format>.stage_bytes(kBands);
  static constexpr int kSpans = Format::kInputs / 32 / Format::kSpanRounds;
  // With registers to spare, a span is decoded while the one before is still being multiplied.
  static constexpr bool kOverlaps = kIsHopper && !kWideFormat<Format>.fits_twice(kBands);

  using Stream = WeightStream<typename Format::Words, kWideFormat<Format>.ring_stages(kBands), false>;
  using Slabs = SlabRing<kStageBytes>;
  using Sums = float[kBands][4];

 public:
  __device__ explicit WideBlock(const WideCall& call)
      : call_(call),
        warp_(warp_id()),
        team_(warp_ / 4 & call.teams_log2),
        part_((blockIdx.y << call.teams_log2) + team_),
        first_row_(blockIdx.x / call.column_tiles * call.block_rows() + (warp_ - 4 * team_) * kUnitRows),
        first_chunk_(part_ * call.split_chunks),
        chunks_(min(call.split_chunks, call.chunks - first_chunk_)) {}

  __device__ void run() const {
    let_next_kernel_start();
    Stream stream(call_, {batch(), first_row_, call_.n, first_chunk_}, chunks_, 0,
                  shared_address(ring(warp_)));
    if (threadIdx.x < 2 * kMaxSlabStages) {
      barriers()[threadIdx.x / kMaxSlabStages].init(threadIdx.x % kMaxSlabStages,
                                                    kWideWarps >> call_.teams_log2);
    }
    __syncthreads();
    request_window(0);
    stream.start();
    Slabs slabs(dynamic_shared() + team_ * call_.slab_stages * kStageBytes, call_.slab_stages,
                barriers()[team_],
                call_.slabs_of(batch(), column_tile()) + int64_t{first_chunk_} * kStagesPerUnit * kStageBytes,
                chunks_ * kStagesPerUnit, warp_ == 4 * team_);
    slabs.start();

    Sums sums = {};
    if constexpr (kIsBlockScaled<Format>) {
      multiply_blocks(stream, slabs, sums);
    } else {
      multiply(stream, slabs, sums);
    }
    write_outputs(sums);
  }

 private:
  __device__ static int batch() { return blockIdx.z; }
  __device__ int column_tile() const { return blockIdx.x % call_.column_tiles; }

  __device__ char* ring(int warp) const {
    return dynamic_shared() + call_.rings_offset + warp * Stream::kRingBytes;
  }

  __device__ SlabBarriers* barriers() const { return reinterpret_cast<SlabBarriers*>(ring(kWideWarps)); }

  // Each warp has two windows of scales, and fills one while it reads the other.
  __device__ ScaleWindow window_at(int unit) const {
    const int index = 2 * warp_ + (unit / kWindowUnits & 1);
    return {shared_address(barriers() + 2) + index * call_.sides.window_bytes(kUnitRows), kUnitRows, batch(),
            first_row_, (first_chunk_ + unit) * Format::kInputs};
  }

  __device__ void request_window(int unit) const {
    if (unit < chunks_)
      window_at(unit).request(call_.sides, min(kUnitRows, call_.n - first_row_), lane_id(), kWarpSize);
  }

  __device__ void multiply(Stream& stream, Slabs& slabs, Sums& sums) const {
    Sums span_sums = {};
    typename Format::ScaleRows scale_rows;
    int unit = 0;
    stream.for_each([&](const typename Format::Words& words) {
      if (unit % kWindowUnits == 0) {
        scale_rows = {call_.sides, window_at(unit), 0};
        request_window(unit + kWindowUnits);
      }
      const typename Format::Scales scales(call_.sides, scale_rows, first_chunk_ + unit++);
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
        if (round == 0) slabs.acquire();
        start_product<typename Format::Operand>(span_sums, a[span % 2], slabs.stage(), 2 * round);
        if (kOverlaps && span + 1 < kSpans) {
          decode(span + 1);
#pragma unroll
          for (int i = 0; i < 8 * Format::kSpanRounds; ++i)
            a[~span & 1][i / 4][i % 4] = pinned(a[~span & 1][i / 4][i % 4]);
        }
        finish_product(span_sums);
        if (round + Format::kSpanRounds == kStageRounds) slabs.release();
        add_span(sums, span_sums, span_scales[span % 2][0], span_scales[span % 2][1]);
      }
    });
  }

  // A unit is one span and one stage.
  __device__ void multiply_blocks(Stream& stream, Slabs& slabs, Sums& sums) const {
    UnitScales scales(call_, batch(), first_row_, first_chunk_);
    Sums unit_sums = {};
    int unit = 0;
    stream.for_each([&](const typename Format::Words& words) {
      uint32_t a[2 * Format::kSpanRounds][4];
      Format::decode_unit(a, words, call_.sides.weight_type);
      slabs.acquire();
      start_product<typename Format::Operand>(unit_sums, a, slabs.stage(), 0);
      finish_product(unit_sums);
      scales.add_scaled(sums, unit_sums, unit++, slabs.stage() + kStageBytes - kStageScaleBytes);
      slabs.release();
    });
  }

  // A block's inbox is [band / parts, part, thread].
  static constexpr int kInboxPitch = kWideThreads * sizeof(float4);
  __device__ static char* inbox() { return dynamic_shared() + threadIdx.x * sizeof(float4); }

  // Band b goes to the team that has part b mod parts. There, each thread adds up and writes what the threads
  // in its own place held.
  __device__ void exchange(const Sums& sums) const {
    const int parts = call_.parts();
    const auto send = [&](auto store) {
#pragma unroll
      for (int band = 0, owner = 0; band < kBands; ++band, owner = owner + 1 == parts ? 0 : owner + 1) {
        const int to_other_team = ((owner & call_.teams_log2) - team_) * (kInboxPitch / 2);
        store(inbox() + (band - owner + part_) * kInboxPitch + to_other_team, owner >> call_.teams_log2,
              float4{sums[band][0], sums[band][1], sums[band][2], sums[band][3]});
      }
    };
    if (call_.splits == 1) {
      __syncthreads();
      send([](char* to, int, float4 x) { at<float4>(to) = x; });
      __syncthreads();
    } else {
      sync_cluster();
      send([](char* to, int block, float4 x) { store_to_block(shared_address(to), block, x); });
      sync_cluster();
    }
  }

  __device__ float4 add_parts(int band) const {
    const char* first = inbox() + (band - part_) * kInboxPitch;
    float4 sum = at<float4>(first);
    add_each<4>(sum, call_.parts() - 1, [&](int i) { return at<float4>(first + (i + 1) * kInboxPitch); });
    return sum;
  }

  // Of an fp32 row of x, whose three terms are the columns of two lanes. The first of them has two.
  __device__ static float add_terms(float first, float second) {
    return sum_lanes<1, 2>(quad_lane() % 2 == 0 ? first + second : first);
  }

  // Whether the scales of x have yet to be applied.
  __device__ bool scales_rows() const { return kTakesInt8<Format> && call_.has_byte_x(); }

  __device__ void write_outputs(const Sums& sums) const {
    const int n = first_row_ + quad_id();
    PendingAffine pending[2];
    for (int half = 0; half < 2; ++half) pending[half].fetch(call_, batch(), min(n + 8 * half, call_.n - 1));
    call_.fuses_outputs || scales_rows() ? write_fused(sums, n, pending) : write_plain(sums, n, pending);
  }

  // The residual is fetched two bands ahead, which for most shapes is all of it before the barriers.
  __device__ void write_fused(const Sums& sums, int n, const PendingAffine (&pending)[2]) const {
    const int parts = call_.parts();
    const FusedOutputs outputs(call_, column_tile(), n);
    FusedOutputs::Residual residual = outputs.fetch(part_), next = outputs.fetch(part_ + parts);
    exchange(sums);
    const Affine affine[] = {pending[0].get(call_), pending[1].get(call_)};
#pragma unroll 1
    for (int band = part_; band < kBands; band += parts) {
      float4 sum = add_parts(band);
      if (call_.terms > 1) sum.x = add_terms(sum.x, sum.y), sum.z = add_terms(sum.z, sum.w);
      if (scales_rows()) sum = outputs.scaled_by_row(band, sum);
      outputs.write(band, {affine[0](sum.x), affine[0](sum.y), affine[1](sum.z), affine[1](sum.w)}, residual);
      residual = next;
      if (band + 2 * parts < kBands) next = outputs.fetch(band + 2 * parts);
    }
  }

  __device__ void write_plain(const Sums& sums, int n, const PendingAffine (&pending)[2]) const {
    const int parts = call_.parts();
    exchange(sums);
    const auto for_my_bands = [&](auto write) {
#pragma unroll 2
      for (int band = part_; band < kBands; band += parts) write(8 * band + 2 * quad_lane(), add_parts(band));
    };
    const Affine affine[] = {pending[0].get(call_), pending[1].get(call_)};
    const int first_m = column_tile() * call_.tile_rows, rows = call_.m - first_m;
    const auto write_as = [&](auto* out) {
      out += output_index(call_, batch(), call_.first_m + first_m, n);
      const auto write_row = [&](int m, float upper, float lower) {
        if (m < rows && n < call_.n) out[int64_t{m} * call_.n] = affine[0](upper);
        if (m < rows && n + 8 < call_.n) out[int64_t{m} * call_.n + 8] = affine[1](lower);
      };
      if (call_.terms == 1) {
        return for_my_bands(
            [&](int m, float4 sum) { write_row(m, sum.x, sum.z), write_row(m + 1, sum.y, sum.w); });
      }
      for_my_bands([&](int column, float4 sum) {
        const float upper = add_terms(sum.x, sum.y), lower = add_terms(sum.z, sum.w);
        if (column % 4 == 0) write_row(column / 4, upper, lower);
      });
    };
    switch (call_.out.dtype) {
      case DType::f16: return write_as(static_cast<half*>(call_.out.data));
      case DType::bf16: return write_as(static_cast<bfloat16*>(call_.out.data));
      default: return write_as(static_cast<float*>(call_.out.data));
    }
  }

  const WideCall& call_;
  const int warp_, team_, part_, first_row_, first_chunk_, chunks_;
};

template <class Format, int kBands>
__global__ void __launch_bounds__(kWideThreads, kWideFormat<Format>.fits_twice(kBands) && kIsHopper ? 2 : 1)
    wide_kernel(const __grid_constant__ WideCall call) {
  WideBlock<Format, kBands>(call).run();
}

// The tiles and splits that should finish soonest. Its `m` is the number of rows in one pass.
WideCall plan_wide(const Call& call, const WideFormat& format, const DeviceFacts& device);

template <class Format>
void launch_wide(const Call& whole, const Gpu& gpu) {
  WideCall call = plan_wide(whole, kWideFormat<Format>, gpu.device);
  call.slabs = static_cast<char*>(gpu.scratch(int64_t{call.batches} * call.column_tiles * call.tile_bytes));
  for (int left = whole.m; left > 0; left -= call.m) {
    call.first_m = whole.m - left;
    call.m = std::min(call.m, left);
    call.column_tiles = ceil_div(call.m, call.tile_rows);

    const dim3 by_row(ceil_div(call.chunks * Format::kInputs / 8, kSlabThreads), call.m, call.batches);
    launch<write_slabs_kernel<Format>>(gpu, {by_row, kSlabThreads}, static_cast<const SlabCall&>(call));
    const dim3 by_tile(ceil_div(call.n, call.block_rows()) * call.column_tiles, call.splits, call.batches);
    const LaunchShape shape = {by_tile, kWideThreads, call.shared_bytes, call.splits};
    switch (call.bands) {
      case 2: launch<wide_kernel<Format, kWideFormat<Format>.least_bands()>>(gpu, shape, call); break;
      case 4: launch<wide_kernel<Format, 4>>(gpu, shape, call); break;
      case 8: launch<wide_kernel<Format, 8>>(gpu, shape, call); break;
      default: launch<wide_kernel<Format, kWideFormat<Format>.most_bands()>>(gpu, shape, call);
    }
  }
}

}  // namespace decodeops::gemv
