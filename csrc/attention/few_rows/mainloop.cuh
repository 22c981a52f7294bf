// The mainloop for few query rows, on mma.sync. docs/attention-kernel.md explains its shape.
//
// A block serves one KV head, up to 16 of its query rows, and one share of the batch's keys. Its math warps
// take turns at the share's tiles, each streaming its own through a private ring. Four steward warps do
// everything else beside them: they list the segments, load the next queries, and add up finished results.
#pragma once

#include "attention/few_rows/feeder.cuh"
#include "attention/few_rows/queries.cuh"
#include "attention/few_rows/warp_state.cuh"
#include "attention/plan.cuh"
#include "attention/unowned.cuh"

namespace decodeops::attention {

constexpr int kStewardWarps = 4;
constexpr int kLoaderWarps = 2;  // The stewards that load queries: one for each of two buffers
constexpr int kStewardThreads = kStewardWarps * kWarpSize;

template <class Cache, int kHeadSize, int kBands>
class DecodeBlock {
  using Math = Products<Cache, kHeadSize, kBands>;
  static constexpr int kRows = kBands * kBandRows;
  using Staged = Queries<Math, kRows>;
  using Loader = QueryLoader<Math, kHeadSize, kRows>;
  using Result = WarpResult<kHeadSize>;

  static constexpr int kTileBytes = kTileKeys * kHeadSize * sizeof(Cache);

  // Shared memory holds this, the rings, and the math warps' results. Segments are numbered from the block's
  // start, and each is one phase of `results_full` and `results_free`.
  struct alignas(128) Control {
    Plan<true> plan;
    Staged queries[2];
    Barrier queries_full[2], results_full, results_free;
  };

 public:
  // A warp with 128 accumulators needs all 255 registers, which only a block of eight warps can have.
  static constexpr int kMaxMathWarps = kHeadSize * kBands <= 256 ? 8 : 4;

  // Where the accumulators allow, a quarter of the registers are left for merge_splits to wait in.
  static constexpr int kMaxRegisters = kMaxMathWarps == 4                             ? 255
                                       : kHeadSize <= 128 && kBands == 1 && kIsHopper ? 128
                                                                                      : 168;
  static constexpr int kStageBytes = 2 * kTileBytes;

  static constexpr int shared_bytes(int math_warps, int stages, int merge_rows) {
    return sizeof(Control) + math_warps * (stages * 2 * kTileBytes + merge_rows * sizeof(Result));
  }

  __device__ explicit DecodeBlock(const DecodeCall& call)
      : call_(call),
        control_(at<Control>(dynamic_shared())),
        kv_head_(blockIdx.x),
        first_row_(blockIdx.y * kRows) {}

  __device__ void run() const {
    const int warp = warp_id();
    if (threadIdx.x == kWarpSize) {
      control_.queries_full[0].init(kWarpSize);
      control_.queries_full[1].init(kWarpSize);
      control_.plan.init();
      control_.results_full.init(call_.step_tiles * kWarpSize);
      control_.results_free.init(kStewardThreads);
    }
    warp < kStewardWarps ? run_steward(warp) : run_math(warp - kStewardWarps);
  }

 private:
  __device__ void run_math(int warp) const {
    warm_parameters(call_);
    control_.plan.draw_up(call_, place(), false);
    control_.plan.for_each_agenda(call_, place(), false,
                                  [&](const Agenda& agenda, int first) { attend(agenda, first, warp); });
  }

  __device__ void run_steward(int warp) const {
    const bool plans = warp == kStewardWarps - 1;
    control_.plan.draw_up(call_, place(), plans);
    if (warp == kLoaderWarps) wait_for_prior_kernels(), write_unowned_tokens(call_, place());
    control_.plan.for_each_agenda(call_, place(), plans,
                                  [&](const Agenda& agenda, int first) { serve(agenda, first, warp); });
  }

  __device__ Place place() const { return {kv_head_, first_row_, static_cast<int>(blockIdx.z)}; }

  __device__ int ring_bytes() const { return call_.stages * 2 * kTileBytes; }

  __device__ Result* results_of(int math_warp) const {
    char* first = dynamic_shared() + sizeof(Control) + call_.step_tiles * ring_bytes();
    return reinterpret_cast<Result*>(first) + math_warp * call_.block_rows;
  }

  // The math warps' side.

  __device__ void attend(const Agenda& agenda, int first, int warp) const {
    const SharedAddress ring = pinned(shared_address(&control_ + 1) + warp * ring_bytes());
    Feeder<Cache, kHeadSize> feeder(call_, agenda, warp, kv_head_);
    const uint32_t key_offset = pinned(Math::key_offset()),
                   value_offset = pinned(Math::value_offset() + kTileBytes);
    if (first == 0) wait_for_prior_kernels();
    feeder.fetch_page();
#pragma unroll 1
    for (SharedAddress stage = ring; stage < ring + ring_bytes(); stage += 2 * kTileBytes) {
      feeder.copy_keys(stage);
      feeder.copy_values(stage + kTileBytes);
    }

    SharedAddress stage = ring;
    const uint32_t stage_toggle = ring ^ (ring + ring_bytes() - 2 * kTileBytes);
    for (int number = first; number < first + agenda.count; ++number) {
      const Segment& segment = agenda.segments[number - first];
      const Staged& queries = control_.queries[number & 1];
      const SharedAddress q = pinned(shared_address(queries.rows) + Math::query_offset());
      const RowRules* rules = queries.rules + pinned(2 * quad_lane());
      const RequestLogits<> to_logits(call_, segment.request, segment.request.length);
      WarpState<Cache, kHeadSize, kBands> state;
      control_.queries_full[number & 1].wait(number >> 1 & 1);

      for (int tile = own_tiles(call_, segment, warp).first_tile, end = segment.end_tile; tile < end;
           tile = tile_after(call_, tile)) {
        // Each half of a stage is refilled as soon as it has been read, so nearly all of the ring is in
        // flight.
        float scores[kBands][4];
        wait_for_oldest_half();
        Math::score(stage + key_offset, q, scores, call_.head_size);
        __syncwarp();
        feeder.copy_keys(stage);

        to_logits(
            scores, tile * kTileKeys, (tile + 1) * kTileKeys,
            [&](int i) -> const RowRules& { return rules[i / 4 * kBandRows + i % 2]; }, quad_id(),
            [](int i) { return i % 4 / 2 * 8; });
        state.weigh(scores);

        wait_for_oldest_half();
        Math::accumulate(stage + value_offset, scores, state.out, call_.head_size);
        __syncwarp();
        feeder.copy_values(stage + kTileBytes);
        stage ^= stage_toggle;
      }

      if (number > 0) control_.results_free.wait(~number & 1);
      state.store(results_of(warp), call_.block_rows);
      control_.results_full.arrive();
    }
  }

  __device__ void wait_for_oldest_half() const {
    wait_for_copies<3>();
    if (call_.stages == 1) wait_for_copies<1>();
    __syncwarp();
  }

  // The stewards' side. They keep the queries two segments ahead.

  __device__ void serve(const Agenda& agenda, int first, int warp) const {
    Loader loader(call_, kv_head_, first_row_);
    if (first == 0) wait_for_prior_kernels();
    for (int i = -2; i < agenda.count; ++i) {
      const int number = first + i;
      const bool loads_ahead = warp == (number & 1) && i + 2 < agenda.count;
      Staged& queries = control_.queries[number & 1];
      if (loads_ahead) loader.fetch(agenda.segments[i + 2].request);
      if (loads_ahead && i < 0) loader.load_heads();
      if (i >= 0) {
        const bool writes = control_.plan.holds(agenda);
        control_.results_full.wait(number & 1);
        if (writes) write_results(agenda.segments[i], queries);
        control_.results_free.arrive();
        if (loads_ahead)
          control_.results_free.wait(number & 1);  // The other stewards are done with these queries
      }
      if (loads_ahead) {
        loader.store(queries, agenda.segments[i + 2].request);
        control_.queries_full[number & 1].arrive();
      }
    }
  }

  __device__ void write_results(const Segment& segment, const Staged& queries) const {
    constexpr int kThreadsPerRow = kHeadSize / 4;
    [[maybe_unused]] constexpr int kRowsAtOnce = kBands > 1 ? 2 : 1;
    const int rows = min(kRows, segment.request.q_len * call_.group.value - first_row_);
    const int column = threadIdx.x % kThreadsPerRow * 4;
    if (column >= call_.head_size) return;
#pragma unroll kRowsAtOnce
    for (int row = threadIdx.x / kThreadsPerRow; row < rows; row += kStewardThreads / kThreadsPerRow) {
      Partial<> total = sum_of_warps(row, column);
      if (segment.request.is_broken) total.softmax.sum = NAN;
      if (segment.slot == Segment::kWhole) {
        queries.results[row].finish(call_, queries.rules[row], total, column);
      } else {
        const int64_t partial = call_.partial_row(segment.slot, queries.partial_rows[row]);
        at<float4>(&call_.partial_values[partial * call_.head_size + column]) = total.values[0];
        if (column == 0) call_.partial_softmax[partial] = total.softmax;
      }
    }
  }

  __device__ Partial<> sum_of_warps(int row, int column) const {
    Partial<> parts[kMaxMathWarps];
#pragma unroll
    for (int warp = 0; warp < kMaxMathWarps; ++warp) {
      const Result& result = results_of(warp)[row];
      if (warp < call_.step_tiles) parts[warp] = {result.softmax, {at<float4>(&result.values[column])}};
    }
    Partial<> total;
    total.add(parts);
    total.values[0] = scaled(total.values[0], 1 / kWeightScale<typename Math::Operand>);
    return total;
  }

  const DecodeCall& call_;
  Control& control_;
  const int kv_head_, first_row_;
};

template <class Cache, int kHeadSize, int kBands>
__global__ void __maxnreg__((DecodeBlock<Cache, kHeadSize, kBands>::kMaxRegisters))
    few_rows_decode_kernel(const __grid_constant__ DecodeCall call) {
  DecodeBlock<Cache, kHeadSize, kBands>(call).run();
}

}  // namespace decodeops::attention
