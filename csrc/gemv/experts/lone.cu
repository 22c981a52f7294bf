// The kernel of moe_gemv for one token, where the instructions before and after the stream count as much as
// the stream. Whatever does not depend on the kernel before is worked out while that one still runs.
#include "device/launch.cuh"
#include "device/logistic.cuh"
#include "gemv/experts/dispatch.cuh"
#include "gemv/experts/prefetch.cuh"
#include "gemv/experts/unit.cuh"
#include "gemv/output.cuh"
#include "gemv/stream.cuh"

namespace decodeops::gemv {
namespace {

template <class Format>
class LoneWarp {
  using Stream = WeightStream<typename Format::Words, kLoneStages, true, true>;
  static constexpr int kPrefetchedTurns = 2;
  static constexpr bool kHasScales = kRowsPerScale<Format> > 0;

 public:
  __device__ explicit LoneWarp(const LoneCall& call)
      : call_(call),
        warp_(warp_id()),
        team_(call.members.divide(warp_)),
        member_(warp_ - team_ * call.members.value),
        split_(member_ & (call.splits - 1)),
        part_(member_ >> call.splits_log2),
        output_((blockIdx.x * call.teams + team_) * kUnitRows) {}

  __device__ void run() const {
    const int first_row = call_.gated ? part_ * call_.outputs : 0, choice = combines() ? part_ : blockIdx.y;
    const UnitPlace tile = {0, first_row + output_, first_row + call_.outputs, split_};
    Stream stream(call_, tile, call_.warp_units, call_.split_chunks, shared(warp_ * Stream::kRingBytes));
    const XColumn<Format> x = x_column();
    const char* x_row = pinned(row_at(call_.x, 0, choice));
    const XReader reader = {pinned(x.address(split_ * kChunkOctets<Format> + quad_lane())),
                            pinned(x.scales + split_ * x.scale_pitch)};

    if (!call_.constant_weights) wait_for_prior_kernels();
    const PendingIndex id = fetch_index(call_.routing.ids, choice);
    if (!call_.constant_weights) x.request(x_row, call_.k / 8);
    const int expert = call_.local_expert(from_lane(id.get(), 0));
    stream.enter_batch(expert);
    stream.start(0, 1);
    const ScaleWindow window = request_scales(expert, tile);
#pragma unroll
    for (int stage = 1; stage < kLoneStages; ++stage) {
      // If the kernel before is still running, its last loads and stores would queue behind a whole ring.
      if (call_.constant_weights) wait_for_copies<0>();
      stream.start(stage, stage + 1);
    }
    const typename Format::ScaleRows scale_rows(call_.sides, window, 0);
    if (call_.constant_weights) {
      wait_for_prior_kernels();
      x.request(x_row, call_.k / 8);
      commit_copies();
    }
    const PendingTerms terms(*this, expert, tile.row, choice);
    prefetch_past_ring(call_, {expert, tile.row, tile.end_row, split_}, kLoneStages, kPrefetchedTurns);
    call_.constant_weights ? wait_for_copies<0>() : wait_for_copies<kLoneStages - 1 - kHasScales>();
    if (kArrangesX<Format>) x.arrange_for_format(call_.x.dtype);
    __syncthreads();

    const Affine affine = terms.get(call_);
    const float sum = expert >= 0 ? affine(multiply(stream, scale_rows, reader)) : affine.bias;
    if (quad_lane() < 2) sum_at(warp_, row()) = sum;
    let_next_kernel_start();
    write_outputs();
  }

 private:
  // What goes on a lane's sum, on its way from memory.
  struct PendingTerms {
    float alpha = 1, input_scale = 1;
    PendingFloat weight, residual;

    __device__ PendingTerms(const LoneWarp& warp, int expert, int tile_row, int choice) {
      const LoneCall& call = warp.call_;
      if (warp.output_ + row() >= call.outputs) return;
      weight = {call.routing.weights, choice};
      if (warp.member_ == 0) residual = {call.residual, warp.output_ + row()};
      if (expert < 0) return;
      if (call.alpha.data) alpha = element_at(call.alpha, expert, tile_row + row());
      if (call.routing.input_scales.data) input_scale = element_at(call.routing.input_scales, expert);
    }

    __device__ Affine get(const LoneCall& call) const {
      return {Format::kOutputScale * alpha * input_scale * weight.get(call.routing.weights, 1),
              residual.get(call.residual, 0)};
    }
  };

  __device__ static SharedAddress shared(int offset) { return shared_address(dynamic_shared()) + offset; }
  __device__ bool combines() const { return call_.routing.weights.data; }

  // All columns of the MMA hold the one token, so a lane may take either of its rows.
  __device__ static int row() { return quad_id() + quad_lane() % 2 * 8; }

  // Each choice has its own if they are combined. The warps that read a column share its copying.
  __device__ XColumn<Format> x_column() const {
    const int octets = call_.split_chunks * kChunkOctets<Format>, column = combines() ? part_ : 0;
    const int sharer = combines() ? team_ * call_.splits + split_ : warp_;
    const int sharers = combines() ? call_.teams * call_.splits : warp_count();
    return {pinned(shared(call_.x_offset + column * 16 * octets)),
            0,
            octets,
            shared(call_.x_scales_offset + column * call_.split_chunks * sizeof(float)),
            sizeof(float),
            afresh(sharer * kWarpSize),
            afresh(sharers * kWarpSize)};
  }

  // For all of K. The warps that take turns at a tile share a window.
  __device__ ScaleWindow request_scales(int expert, const UnitPlace& tile) const {
    const ScaleWindow window = {
        shared(call_.scales_offset + (warp_ >> call_.splits_log2) * call_.window_bytes), kWindowRows<Format>,
        max(0, expert), tile.row / max(1, kRowsPerScale<Format>), 0};
    if (kHasScales && expert >= 0) {
      window.request(call_.sides, min(kWindowRows<Format>, tile.end_row - tile.row),
                     split_ * kWarpSize + lane_id(), call_.splits * kWarpSize);
    }
    return window;
  }

  __device__ float multiply(Stream& stream, const typename Format::ScaleRows& scale_rows, XReader x) const {
    float sums[1][4] = {};
#pragma unroll 1
    for (int stage = 0, chunk = split_; chunk < call_.split_chunks; chunk += call_.splits) {
      if (chunk >= call_.release_chunk) let_next_kernel_start();
      const typename Format::Words words = stream.take(stage);
      stage = stage == kLoneStages - 1 ? 0 : stage + 1;
      add_unit_product<Format, 1>(sums, words, typename Format::Scales(call_.sides, scale_rows, chunk), x, 1);
      x.first += call_.splits * 16 * kChunkOctets<Format>;
      x.scales += call_.splits * sizeof(float);
    }
    return quad_lane() % 2 ? sums[0][2] : sums[0][0];
  }

  __device__ float& sum_at(int warp, int row) const {
    return at<float>(dynamic_shared() + call_.sums_offset + (warp * kUnitRows + row) * sizeof(float));
  }

  // Each half of the first member's lanes adds up half of the team: the gates, and the ups.
  __device__ void write_outputs() const {
    const int half = lane_id() / kUnitRows, row = lane_id() % kUnitRows;
    const int first_half = (call_.members.value + 1) / 2, count = half ? call_.members.value / 2 : first_half;
    const float* parts = &sum_at(warp_ + half * first_half, row);
    const int output = (blockIdx.x * call_.teams + afresh(team_)) * kUnitRows + row;
    __syncthreads();
    if (member_ != 0) return;
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kLoneWarps<Format> / 2; ++i) sum += i < count ? parts[i * kUnitRows] : 0;
    const float other = from_lane(sum, kUnitRows + row);
    if (half == 0 && output < call_.outputs) {
      store_float(call_.out.data, blockIdx.y * call_.outputs + output, call_.out.dtype,
                  call_.gated ? silu(sum) * other : sum + other);
    }
  }

  const LoneCall& call_;
  const int warp_, team_, member_;
  const int split_;   // Its turn along K
  const int part_;    // Gates or ups, or a choice
  const int output_;  // The first of its tile
};

// A block takes half of a multiprocessor's registers at most, so the next kernel can start beside it.
template <class Format>
__global__ void __launch_bounds__(kLoneWarps<Format>* kWarpSize, kIsHopper ? 2 : 1)
    lone_token_kernel(const __grid_constant__ LoneCall call) {
  warm_parameters(call);
  LoneWarp<Format>(call).run();
}

}  // namespace

bool fits_lone_token(const Problem& problem, const Routing& routing, const Weights& weights,
                     const DeviceFacts& device) {
  return with_expert_format(problem, weights, [&](auto format) {
    LoneCall call = {routed_call(problem, routing, weights, decltype(format)::kInputs)};
    return plan_lone_token(call, kUnitFacts<decltype(format)>, device).has_value();
  });
}

void lone_token(const Problem& problem, const Routing& routing, const Weights& weights, const Gpu& gpu) {
  with_expert_format(problem, weights, [&](auto format) {
    using Format = decltype(format);
    LoneCall call = {routed_call(problem, routing, weights, Format::kInputs)};
    const LaunchShape shape = plan_lone_token(call, kUnitFacts<Format>, gpu.device).value();
    launch<lone_token_kernel<Format>>(gpu, shape, call);
  });
}

}  // namespace decodeops::gemv
