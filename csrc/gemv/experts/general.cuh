// The kernel of moe_gemv for any number of tokens. docs/experts-kernel.md explains its shape.
//
// A block makes a panel of one expert's outputs. The rows of x that chose the expert wait in shared memory,
// and every warp streams its own tiles of weights past them. More rows than the sums hold take further
// passes.
#pragma once

#include "device/launch.cuh"
#include "device/logistic.cuh"
#include "gemv/experts/prefetch.cuh"
#include "gemv/experts/scales.cuh"
#include "gemv/experts/x.cuh"
#include "gemv/output.cuh"

namespace decodeops::gemv {

// What a warp does for its team.
struct Role {
  int warp, member;
  int split;         // Its turn along K
  int first_output;  // Of its team's tiles

  __device__ explicit Role(const ExpertCall& call) : warp(warp_id()) {
    const int team = call.members.divide(warp);
    member = warp - team * call.members.value;
    split = member >> call.gated & (call.splits - 1);
    first_output = (blockIdx.x * call.teams + team) * call.team_tiles * kUnitRows;
  }

  __device__ int end_output(const ExpertCall& call) const {
    return afresh(first_output) + call.team_tiles * kUnitRows;
  }
  __device__ int first_row(const ExpertCall& call) const {
    return afresh(member) & call.gated ? call.outputs : 0;
  }

  __device__ UnitPlace place(const ExpertCall& call, int expert, int output, int chunk) const {
    const int first = first_row(call);
    return {expert, first + output, first + min(call.outputs, end_output(call)), chunk};
  }
};

template <class Format>
using ExpertStream = WeightStream<typename Format::Words, kExpertStages<Format>, true, true>;

template <class Format>
class ExpertPass {
  static constexpr int kStages = kExpertStages<Format>, kMostBands = kExpertBands<Format>;
  static constexpr int kStagesAheadOfX = 2, kPrefetchedTurns = 4;
  static constexpr int kInputScaleLane = kUnitRows;
  using ScaleRows = typename Format::ScaleRows;
  using Sums = float[kMostBands][4];

 public:
  __device__ ExpertPass(const ExpertCall& call, const Role& role, ExpertStream<Format>& stream, int expert,
                        const XSlab<Format>& x)
      : call_(call), role_(role), expert_(expert), x_(x), stream_(stream), windows_(call, role.warp) {}

  __device__ void run() {
    // Loads return in order, so unless x must wait for the kernel before, some weights are kept behind it.
    stream_.enter_batch(expert_);
    stream_.start(0, kStagesAheadOfX);
    windows_.request(place(role_.first_output, 0));
    if (call_.constant_weights) {
      stream_.start(kStagesAheadOfX, kStages);
      wait_for_prior_kernels();
      let_next_kernel_start();
    }
    x_.request(0);
    if (!call_.constant_weights) stream_.start(kStagesAheadOfX, kStages);
    if (kGainsFromPrefetch<Format> &&
        static_cast<int>(blockIdx.y * gridDim.x + blockIdx.x) < call_.early_blocks)
      prefetch_past_ring(call_, place(role_.first_output, role_.split), kStages, kPrefetchedTurns);
    call_.constant_weights ? wait_for_copies<0>() : wait_for_copies<kStages - kStagesAheadOfX>();
    x_.arrange_for_format();
    __syncthreads();

#pragma unroll 1
    for (int output = role_.first_output; output < role_.end_output(call_); output += kUnitRows) {
      const float factors = fetch_factors(output);
      Sums sums = {};
      multiply_tile(sums, output);
      write_tile(sums, output, factors);
    }
  }

 private:
  __device__ UnitPlace place(int output, int chunk) const {
    return role_.place(call_, afresh(expert_), output, chunk);
  }

  // The first 16 lanes get the tile's alphas, and the next the expert's input scale.
  __device__ float fetch_factors(int output) const {
    if (!call_.has_factors) return 1;
    const int lane = pinned(lane_id());
    const float* factor = nullptr;
    if (call_.alpha.data && lane < kUnitRows && output + lane < call_.outputs)
      factor = &element_at(call_.alpha, expert_, role_.first_row(call_) + output + lane);
    if (call_.routing.input_scales.data && lane == kInputScaleLane)
      factor = &element_at(call_.routing.input_scales, expert_);
    return factor ? *factor : 1;
  }

  // The stream is cut wherever the slab of x or the window of scales ends.
  __device__ void multiply_tile(Sums& sums, int output) {
    const bool has_first_slab = output == role_.first_output || x_.chunks() == call_.split_chunks;
    int slab_end = has_first_slab ? x_.chunks() : 0, window_end = 0;
    XReader x = x_.reader(role_.split);
    ScaleRows scale_rows;
#pragma unroll 1
    for (int chunk = 0; chunk < call_.split_chunks;) {
      if (chunk == slab_end) {
        replace_x(chunk);
        x = x_.reader(role_.split);
        slab_end += x_.chunks();
      }
      if (chunk == window_end) {
        window_end = min(chunk + call_.window_chunks, call_.split_chunks);
        const bool ends_tile = window_end == call_.split_chunks;
        scale_rows = windows_.turn(place(output, chunk),
                                   ends_tile ? place(output + kUnitRows, 0) : place(output, window_end));
      }
      const int end = min(slab_end, window_end);
      if (x_.columns() <= 8) {
        multiply_units<1>(sums, scale_rows, x, chunk, end);
      } else if (x_.columns() <= 16) {
        multiply_units<2>(sums, scale_rows, x, chunk, end);
      } else {
        multiply_units<kMostBands>(sums, scale_rows, x, chunk, end);
      }
    }
  }

  __device__ void replace_x(int first_chunk) const {
    __syncthreads();
    x_.request(first_chunk);
    wait_for_copies<0>();
    x_.arrange_for_format();
    __syncthreads();
  }

  template <int kBands>
  __device__ void multiply_units(Sums& sums, const ScaleRows& scale_rows, XReader& x, int& chunk, int end) {
#pragma unroll 1
    do {
      const typename Format::Words words = stream_.take(stage_);
      stage_ = stage_ == kStages - 1 ? 0 : stage_ + 1;
      const typename Format::Scales scales(call_.sides, scale_rows, chunk + role_.split);
      add_unit_product<Format, kBands>(sums, words, scales, x, x_.columns());
      x_.next_turn(x);
      chunk += call_.splits;
    } while (chunk < end);
    // These are zeros anyway, but now the loop may have their registers.
#pragma unroll
    for (int i = 4 * kBands; i < 4 * kMostBands; ++i) sums[i / 4][i % 4] = 0;
  }

  // The bands move down in turn, so that one copy of the code serves them all.
  __device__ void write_tile(Sums& sums, int output, float factors) const {
    const int lane = pinned(lane_id());
    float upper = Format::kOutputScale, lower = upper;
    if (call_.has_factors) {
      const float common = upper * from_lane(factors, kInputScaleLane);
      upper = common * from_lane(factors, lane / 4), lower = common * from_lane(factors, lane / 4 + 8);
    }
#pragma unroll 1
    for (int first = 0;; first += 8) {
      float4 values = {sums[0][0] * upper, sums[0][1] * upper, sums[0][2] * lower, sums[0][3] * lower};
      if (call_.members.value > 1) values = join_team(values);
      if (role_.member == 0) store(values, output + lane / 4, first + lane % 4 * 2);
      if (first + 8 >= x_.columns()) return;
#pragma unroll
      for (int i = 4; i < 4 * kMostBands; ++i) sums[i / 4 - 1][i % 4] = sums[i / 4][i % 4];
    }
  }

  // Only the first member gets the result.
  __device__ float4 join_team(float4 values) const {
    float4* mine = &at<float4>(dynamic_shared() + call_.sums_offset) + pinned(threadIdx.x);
    __syncthreads();  // The sums before have been read
    *mine = values;
    __syncthreads();
    if (role_.member != 0) return values;
    float4 even = values, odd = mine[kWarpSize];
#pragma unroll
    for (int member = 2; member < kMaxExpertWarps; ++member) {
      float4& sum = member % 2 ? odd : even;
      if (member < call_.members.value) sum = sum + mine[member * kWarpSize];
    }
    if (!call_.gated) return even + odd;
    return {silu(even.x) * odd.x, silu(even.y) * odd.y, silu(even.z) * odd.z, silu(even.w) * odd.w};
  }

  // A lane has two columns, of one output and of the one 8 further on.
  __device__ void store(float4 values, int output, int column) const {
    const bool has_upper = output < call_.outputs, has_lower = output + 8 < call_.outputs;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool exists = column + i < x_.columns();
      const int64_t index = int64_t{x_.pair(exists ? column + i : 0)} * call_.outputs + output;
      const float upper = i == 0 ? values.x : values.y, lower = i == 0 ? values.z : values.w;
      const auto write = [&](auto* out, auto first, auto second) {
        if (exists && has_upper) out[index] = first;
        if (exists && has_lower) out[index + 8] = second;
      };
      const uint32_t both = pack(upper, lower, call_.out.dtype);
      call_.out.dtype == DType::f32
          ? write(static_cast<float*>(call_.out.data), upper, lower)
          : write(static_cast<uint16_t*>(call_.out.data), both & 0xFFFF, both >> 16);
    }
  }

  const ExpertCall& call_;
  const Role& role_;
  const int expert_;
  const XSlab<Format>& x_;
  ExpertStream<Format>& stream_;
  int stage_ = 0;
  ScaleWindows<Format> windows_;
};

template <class Format>
__global__ void __launch_bounds__(kMaxExpertWarps* kWarpSize, kIsHopper ? 2 : 1)
    experts_kernel(const __grid_constant__ ExpertCall call) {
  warm_parameters(call);
  const PairList list(call);
  if (static_cast<int>(blockIdx.y) == call.expert_rows) {
    wait_for_prior_kernels();
    let_next_kernel_start();
    return list.settle_dropped_pairs();
  }
  list.prepare();

  int expert = 0;
#pragma unroll 1
  for (int first = 0; first == 0 || first < list.size(); first += call.pass_columns) {
    // All that does not depend on the ids is done before they are due.
    const Role role(call);
    ExpertStream<Format> stream(
        call, role.place(call, 0, role.first_output, role.split), call.warp_units, call.split_chunks,
        shared_address(dynamic_shared()) + role.warp * ExpertStream<Format>::kRingBytes);
    if (first == 0) {
      if (!call.constant_weights) wait_for_prior_kernels(), let_next_kernel_start();
      expert = list.search();
      if (list.size() == 0) return;
    } else {
      __syncthreads();  // The pass before has done with x
    }
    const XSlab<Format> x(call, first, min(call.pass_columns, list.size() - first));
    ExpertPass<Format>(call, role, stream, expert, x).run();
  }
}

}  // namespace decodeops::gemv
