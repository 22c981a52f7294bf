// The kernel of moe_gemv. docs/experts-kernel.md explains its shape.
//
// A block works in passes. In each, the rows of x that chose one expert wait in shared memory, and every warp
// streams its own tiles of that expert's weights past them.
#pragma once

#include "device/launch.cuh"
#include "device/logistic.cuh"
#include "gemv/experts_scales.cuh"
#include "gemv/experts_x.cuh"
#include "gemv/output.cuh"

namespace decodeops::gemv {

// What a warp does for its team. It is worked out afresh wherever it is needed, which spares the main loop
// its registers.
struct Role {
  int warp, team, member;
  int first_row;  // Of the gates or of the ups
  int first_chunk;

  __device__ explicit Role(const ExpertCall& call)
      : warp(warp_id()),
        team(call.members.divide(warp)),
        member(warp - team * call.members.value),
        first_row(call.gated && member % 2 ? call.outputs : 0),
        first_chunk((member >> call.gated & (call.splits - 1)) * call.split_chunks) {}
};

template <class Format>
class ExpertPass {
  static constexpr int kStages = kExpertStages<Format>;
  static constexpr int kMostBands = kExpertBands<Format>;
  static constexpr int kStagesAheadOfX = 2;
  // Decoded at once for all bands. A whole span would not fit in the registers beside their sums.
  static constexpr int kStepRounds = Format::kSpanRounds > 1 ? 2 : 1;
  using Stream = WeightStream<typename Format::Words, kStages, true>;
  using Reader = typename XSlab<Format>::Reader;
  using ScaleRows = typename Format::ScaleRows;
  using Sums = float[kMostBands][1][4];

 public:
  __device__ ExpertPass(const ExpertCall& call, const Role& role, const Pass& pass)
      : call_(call),
        expert_(pass.expert),
        columns_(pass.columns),
        output_((pass.first_round * call.teams + role.team * pass.rounds) * kUnitRows),
        end_output_(output_ + pass.rounds * kUnitRows),
        x_(call, pass.columns),
        stream_(call, place(role, output_, role.first_chunk), pass.rounds * call.split_chunks,
                role.first_chunk + call.split_chunks,
                shared_address(dynamic_shared()) + role.warp * Stream::kRingBytes),
        windows_(call, role.warp) {}

  template <class ListPairs>
  __device__ void run(const Role& role, ListPairs list_pairs) {
    // Loads return in order, so unless x must wait for the kernel before, some weights are kept behind it.
    windows_.request(place(role, output_, role.first_chunk));
    stream_.start(0, call_.constant_weights ? kStages : kStagesAheadOfX);
    const PairList list(call_, role.warp);
    list_pairs(list);
    if (call_.constant_weights) wait_for_prior_kernels(), let_next_kernel_start();
    x_.request(list, 0);
    if (!call_.constant_weights) stream_.start(kStagesAheadOfX, kStages);
    if (call_.combines()) fetch_addends(role);
    call_.constant_weights ? wait_for_copies<0>() : wait_for_copies<kStages - kStagesAheadOfX>();
    x_.arrange_for_format();
    __syncthreads();

#pragma unroll 1
    for (bool is_first = true; output_ < end_output_; output_ += kUnitRows, is_first = false) {
      const float factors = fetch_factors();
      Sums sums = {};
      multiply_tile(sums, is_first);
      write_tile(sums, factors);
    }
  }

 private:
  static constexpr int kInputScaleLane = kUnitRows;

  __device__ UnitPlace place(const Role& role, int output, int chunk) const {
    const int end = expert_ >= 0 ? min(call_.outputs, end_output_) : 0;
    return {max(0, expert_), role.first_row + output, role.first_row + end, chunk};
  }

  // The first 16 lanes get the tile's alphas, and the next the expert's input scale.
  __device__ float fetch_factors() const {
    if (expert_ < 0 || !call_.has_factors) return 1;
    const int lane = pinned(lane_id()), first_row = Role(call_).first_row + output_;
    const float* factor = nullptr;
    if (call_.alpha.data && lane < kUnitRows && output_ + lane < call_.outputs)
      factor = &element_at(call_.alpha, expert_, first_row + lane);
    if (call_.routing.input_scales.data && lane == kInputScaleLane)
      factor = &element_at(call_.routing.input_scales, expert_);
    return factor ? *factor : 1;
  }

  // For a lone token: the tile's residual, and then the warp's routing weight.
  __device__ float& addend(const Role& role, int index) const {
    return at<float>(dynamic_shared() + call_.addends_offset +
                     (role.warp * kWarpSize + index) * sizeof(float));
  }

  __device__ void fetch_addends(const Role& role) const {
    const bool is_row = lane_id() < kUnitRows && output_ + lane_id() < call_.outputs;
    const Floats source = lane_id() < kUnitRows ? call_.residual : call_.routing.weights;
    const int index = lane_id() < kUnitRows ? (is_row ? output_ + lane_id() : 0) : role.member;
    addend(role, lane_id()) = load_float(source, index, 0);
  }

  // The stream is cut wherever the slab of x or the window of scales ends.
  __device__ void multiply_tile(Sums& sums, bool has_first_slab) {
    int chunk = Role(call_).first_chunk, window_end = chunk;
    int slab_end = has_first_slab || x_.chunks() >= call_.split_chunks ? x_.chunks() : 0;
    const int end_chunk = chunk + call_.split_chunks;
    Reader x = x_reader(chunk);
    ScaleRows scale_rows;
#pragma unroll 1
    while (chunk < end_chunk) {
      if (chunk == slab_end) {
        replace_x(chunk);
        x = x_reader(0);
        slab_end = chunk + x_.chunks();
      }
      if (chunk == window_end) {
        const Role role(call_);
        window_end = min(chunk + call_.window_chunks, end_chunk);
        const bool ends_tile = window_end == end_chunk;
        scale_rows = windows_.turn(place(role, output_, chunk),
                                   ends_tile ? place(role, output_ + kUnitRows, role.first_chunk)
                                             : place(role, output_, window_end));
      }
      const int end = min(slab_end, window_end);
      if (columns_ <= 8) {
#pragma unroll 1
        do multiply_unit<1>(sums, scale_rows, x, chunk);
        while (++chunk < end);
      } else {
#pragma unroll 1
        do multiply_unit<kMostBands>(sums, scale_rows, x, chunk);
        while (++chunk < end);
      }
    }
  }

  __device__ Reader x_reader(int chunk) const {
    return x_.reader(call_.combines() ? Role(call_).member : pinned(lane_id()) / 4, chunk);
  }

  __device__ void replace_x(int first_chunk) const {
    __syncthreads();
    x_.request(PairList(call_, Role(call_).warp), first_chunk);
    wait_for_copies<0>();
    x_.arrange_for_format();
    __syncthreads();
  }

  template <int kBands>
  __device__ void multiply_unit(Sums& sums, const ScaleRows& scale_rows, Reader& x, int chunk) {
    const typename Format::Words words = stream_.take(stage_);
    stage_ = stage_ == kStages - 1 ? 0 : stage_ + 1;
    const typename Format::Scales scales(call_.sides, scale_rows, chunk);
#pragma unroll
    for (int first = 0; first < Format::kInputs / 32; first += Format::kSpanRounds) {
      const typename Format::Span span(scales, first / Format::kSpanRounds);
#pragma unroll
      for (int round = first; round < first + Format::kSpanRounds; round += kStepRounds)
        multiply_step<kBands>(sums, span, words, x, round);
    }
    x.next_unit();
  }

  template <int kBands>
  __device__ void multiply_step(Sums& sums, const typename Format::Span& span,
                                const typename Format::Words& words, Reader x, int first_round) const {
    uint32_t a[kStepRounds][2][4];
#pragma unroll
    for (int i = 0; i < kStepRounds; ++i) decode_round(a[i][0], a[i][1], span, words, first_round + i);
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      if (band > 1 && 8 * band >= columns_) break;
      if (band > 0) x.next_band();
      float step_sums[1][4] = {};
#pragma unroll
      for (int i = 0; i < kStepRounds; ++i) {
        const uint4 b = x.load(first_round + i);
        mma<typename Format::Operand>(step_sums[0], a[i][0], b.x, b.y);
        mma<typename Format::Operand>(step_sums[0], a[i][1], b.z, b.w);
      }
      add_span(sums[band], step_sums, span.scale(0), span.scale(1));
    }
  }

  // The bands move down in turn, so that one copy of the code serves them all.
  __device__ void write_tile(Sums& sums, float factors) const {
    const Role role(call_);
    const int lane = pinned(lane_id()), columns = call_.combines() ? 1 : columns_;
    const float weight = call_.combines() ? addend(role, kUnitRows) : 1;
    const float common = Format::kOutputScale * from_lane(factors, kInputScaleLane) * weight;
    const float upper = common * from_lane(factors, lane / 4),
                lower = common * from_lane(factors, lane / 4 + 8);
#pragma unroll 1
    for (int first = 0;; first += 8) {
      const float* band = sums[0][0];
      float4 values = {band[0] * upper, band[1] * upper, band[2] * lower, band[3] * lower};
      if (expert_ < 0) values = {};
      if (call_.members.value > 1) values = join_team(role, values);
      const int column = first + lane % 4 * 2;
      if (role.member == 0 && column < columns) store(role, lane / 4, column, values.x, values.z);
      if (role.member == 0 && column + 1 < columns) store(role, lane / 4, column + 1, values.y, values.w);
      if (first + 8 >= columns) return;
#pragma unroll
      for (int i = 4; i < 4 * kMostBands; ++i) sums[i / 4 - 1][0][i % 4] = sums[i / 4][0][i % 4];
    }
  }

  // Only the first member gets the result.
  __device__ float4 join_team(const Role& role, float4 values) const {
    float4* mine = &at<float4>(dynamic_shared() + call_.sums_offset) + pinned(threadIdx.x);
    __syncthreads();  // The sums before have been read
    *mine = values;
    __syncthreads();
    if (role.member != 0) return values;
    const auto sum_from = [&](int first, int step) {
      float4 sum = {};
      add_each<4>(sum, call_.members.value >> call_.gated,
                  [&](int i) { return mine[(first + i * step) * kWarpSize]; });
      return sum;
    };
    const float4 sum = sum_from(0, 1 + call_.gated);
    if (!call_.gated) return sum;
    const float4 up = sum_from(1, 2);
    return {silu(sum.x) * up.x, silu(sum.y) * up.y, silu(sum.z) * up.z, silu(sum.w) * up.w};
  }

  __device__ void store(const Role& role, int upper_row, int column, float upper, float lower) const {
    const int pair = PairList::first_pair(call_) + PairList(call_, role.warp)[column];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = upper_row + 8 * i;
      if (output_ + row >= call_.outputs) return;
      const float value = i == 0 ? upper : lower;
      store_float(call_.out.data, int64_t{pair} * call_.outputs + output_ + row, call_.out.dtype,
                  call_.combines() ? value + addend(role, row) : value);
    }
  }

  const ExpertCall& call_;
  const int expert_, columns_;
  int output_;  // The first of the tile in hand
  const int end_output_;
  const XSlab<Format> x_;
  Stream stream_;
  int stage_ = 0;
  ScaleWindows<Format> windows_;
};

// A lone token's choices are their own schedule.
__device__ inline Pass pass_of_one_token(const ExpertCall& call, const Role& role) {
  const int choice = call.combines() ? role.member : static_cast<int>(blockIdx.y);
  return {call.local_expert(from_lane(load_index(call.routing.ids, choice), 0)), static_cast<int>(blockIdx.x),
          1, call.combines() ? call.pairs : 1};
}

__device__ inline void mark_pair(const ExpertCall& call, int pair, bool is_kept) {
  if (threadIdx.x == 0) call.routing.kept_pairs[pair] = is_kept ? pair : -1;
}

__device__ inline void write_zeros(const ExpertCall& call, int pair) {
#pragma unroll 1
  for (int output = threadIdx.x; output < call.outputs; output += blockDim.x)
    store_float(call.out.data, int64_t{pair} * call.outputs + output, call.out.dtype, 0);
}

template <class Format>
__global__ void __launch_bounds__(kMaxExpertWarps* kWarpSize, kIsHopper ? 2 : 1)
    experts_kernel(const __grid_constant__ ExpertCall call) {
  warm_parameters(call);
  Schedule schedule(call);
  if (!call.has_one_token()) schedule.prepare();
  if (!call.constant_weights) wait_for_prior_kernels(), let_next_kernel_start();

  if (!call.has_one_token()) schedule.read_ids();
  while (true) {
    const Role role(call);
    const Pass pass = call.has_one_token() ? pass_of_one_token(call, role) : schedule.next();
    if (pass.rounds == 0) break;
    ExpertPass<Format>(call, role, pass).run(role, [&](const PairList& list) {
      if (!call.has_one_token()) return schedule.list_pairs(pass, list);
      list.set(lane_id(), lane_id());
      __syncwarp();
    });
    if (call.has_one_token()) {
      if (call.routing.kept_pairs && blockIdx.x == 0) mark_pair(call, blockIdx.y, pass.expert >= 0);
      return;
    }
    __syncthreads();  // Before the next pass replaces x
    schedule.resume();
  }
  wait_for_prior_kernels();  // A block may have had no pass
  schedule.for_each_pair([&](int pair, bool is_kept) {
    if (call.routing.kept_pairs) return mark_pair(call, pair, is_kept);
    if (!is_kept) write_zeros(call, pair);
  });
}

template <class Format>
void launch_experts(ExpertCall call, const Gpu& gpu) {
  call.chunks = ceil_div(call.k, Format::kInputs);
  call.row_bytes = call.k / 8 * (8 * kUnitRowBytes / Format::kInputs);
  const UnitFacts unit = {Format::kInputs, kExpertStages<Format>, kWindowRows<Format>, kExpertBands<Format>};
  const LaunchShape shape = plan_experts(call, unit, gpu.device);
  launch<experts_kernel<Format>>(gpu, shape, call);
}

}  // namespace decodeops::gemv
