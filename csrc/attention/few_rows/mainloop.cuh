// The mainloop for few query rows, on mma.sync. docs/attention-kernel.md explains its shape.
//
// A block serves one KV head, up to 16 of its query rows, and one share of the batch's keys. Its math warps
// take turns at the share's tiles, each streaming its own through a private ring. Four epilogue warps do
// everything else beside them: they list the segments, load the next queries, and add up finished results.
#pragma once

#include "attention/few_rows/products.cuh"
#include "attention/result.cuh"
#include "attention/row_finder.cuh"
#include "core/error.h"
#include "device/launch.cuh"

namespace decodeops::attention {

constexpr int kEpilogueWarps = 4;
constexpr int kEpilogueThreads = kEpilogueWarps * kWarpSize;

// Copies a warp's tiles to its ring. It goes through the same tiles as the arithmetic does, but earlier, so
// the stream of copies runs on across the ends of requests.
template <class Cache, int kHeadSize>
struct Feeder {
  const DecodeCall& call;
  const HeadCache cache;  // Lanes 0 to 15 find the rows of K, and the others those of V
  RowFinder<true> finder;
  const RowCopier<kHeadSize * sizeof(Cache)> copier = {};
  bool has_tile = false;
  uint64_t row = 0;

  // The next tile's keys, or its values. This commits a group even when the tiles have run out, so that the
  // arithmetic can always wait for a fixed number of groups.
  template <bool kValues>
  __device__ void copy(SharedAddress stage) {
    if (!kValues) has_tile = finder.has_tile();
    if (has_tile) {
      if (!kValues) row = finder.take([&](KeySlot slot) { return cache.row(call, slot, &kZeroRow); });
      // FP8 rows need only be aligned to 8 bytes.
      const int bytes = call.head_size * int{sizeof(Cache)}, lane = kValues * kTileKeys;
      sizeof(Cache) > 1 || call.cache_is_aligned
          ? copier.copy(stage, row, lane, bytes)
          : RowCopier<kHeadSize * sizeof(Cache), 8>().copy(stage, row, lane, bytes);
    }
    commit_copies();
  }
};

// A segment's query rows in shared memory, with their rules and the places of their results.
template <class Math, int kRows>
struct Queries {
  RowRules rules[kRows];
  ResultRow results[kRows];
  int partial_rows[kRows];  // Within a slot
  alignas(16) char rows[kRows][Math::kQueryPitch];

  __device__ void describe(int row, const DecodeCall& call, const Request& request, QueryRow query,
                           HeadTerms terms) {
    static_cast<HeadTerms&>(rules[row]) = terms;
    place_row<8>(rules[row], call, request, query.q_token, request.length);
    results[row] = {call, request.q_begin + query.q_token, query.head};
    partial_rows[row] = call.partial_row(query.q_token, query.head);
  }
};

// Brings one segment's queries after another to shared memory. Two warps take turns. Missing rows are zeros.
// Another loader may need more warps for a segment, and may bring a key that is not in the cache yet.
template <class Cache, int kHeadSize, int kN8s>
struct QueryLoader {
  using Math = Products<Cache, kHeadSize, kN8s>;
  using Call = DecodeCall;
  using RawOctet = typename Math::RawOctet;
  using Staged = Queries<Math, kN8s * kN8Rows>;
  static constexpr int kWarps = 1, kLanesPerRow = 4 / kN8s, kOctets = kHeadSize / 8 / kLanesPerRow;
  static constexpr bool kHasNewKey = false;

  const Call& call;
  const Place place;
  const QueryRow query = {call, place.kv_head, place.first_row + lane_id() / kLanesPerRow};
  const int lead = Math::kIsFp8 ? call.lead_bytes(place.kv_head) : 0;
  const char* const origin = pinned(row_at(call.q, query.q_token, query.head));  // If its request came first
  HeadTerms terms = {};  // A row has the same head in every request
  RawOctet q[kOctets] = {};

  __device__ static int octet(int i) { return i * kLanesPerRow + lane_id() % kLanesPerRow; }

  // Only starts the loads.
  __device__ void fetch(const Segment& segment, bool is_early) {
    const auto* source = reinterpret_cast<const RawOctet*>(
        origin + segment.request.q_begin * call.q.stride[0] * (sizeof(q[0]) / 8));
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      const bool is_live =
          query.q_token < segment.request.q_len && 8u * octet(i) - lead < uint32_t(call.head_size);
      q[i] = is_live ? source[octet(i) - lead / 8] : RawOctet{};
    }
    if (is_early && query.q_token < call.max_q_len) terms = load_head_terms(call, place.kv_head, query.head);
  }

  __device__ void store(Staged& queries, const Segment& segment, Barrier& full) {
    const int row = lane_id() / kLanesPerRow;
    HeadTerms fitted = terms;
    if constexpr (Math::kIsFp8) fitted.scale *= call.q.dtype == DType::f16 ? 1 : fit_to_fp16<kLanesPerRow>(q);
#pragma unroll
    for (int i = 0; i < kOctets; ++i) Math::store_query(queries.rows[row], octet(i), q[i]);
    if (octet(0) == 0) queries.describe(row, call, segment.request, query, fitted);
    full.arrive();
  }
};

template <class Cache, int kHeadSize, int kN8s, class Loader>
class DecodeBlock {
  using Math = Products<Cache, kHeadSize, kN8s>;
  using Result = WarpResult<kHeadSize>;
  using Staged = typename Loader::Staged;
  static constexpr int kRows = kN8s * kN8Rows, kTileBytes = kTileKeys * kHeadSize * sizeof(Cache);

  // Shared memory holds this, the rings, and the math warps' results. Segments are numbered from the block's
  // start, and each is one phase of `results_full` and `results_free`.
  struct alignas(128) Control {
    Plan<true> plan;
    Staged queries[2];
    Barrier queries_full[2], results_full, results_free;
  };

 public:
  // A warp with 128 accumulators needs all 255 registers, which only a block of eight warps can have.
  static constexpr int kMaxMathWarps = kHeadSize * kN8s <= (sizeof(Cache) == 1 ? 384 : 256) ? 8 : 4;

  // Where the accumulators allow, registers are left for a block of merge_splits to wait in.
  static constexpr int kMaxRegisters = kMaxMathWarps == 4 ? 255
                                       : kHeadSize <= 128 && kN8s == 1 && kIsHopper
                                           ? 128 + 8 * Loader::kHasNewKey
                                           : 168;
  static constexpr int kStageBytes = 2 * kTileBytes;

  static constexpr int shared_bytes(int math_warps, int stages, int merge_rows) {
    return sizeof(Control) + math_warps * (stages * kStageBytes + merge_rows * sizeof(Result));
  }

  __device__ explicit DecodeBlock(const typename Loader::Call& call) : call_(call) {}

  __device__ void run() const {
    const int warp = warp_id();
    if (threadIdx.x == kWarpSize) {
      for (Barrier& full : control_.queries_full) full.init(Loader::kWarps * kWarpSize);
      control_.plan.init();
      control_.results_full.init(call_.step_tiles * kWarpSize);
      control_.results_free.init(kEpilogueThreads);
    }
    Plan<true>& plan = control_.plan;
    if (warp < kEpilogueWarps) {
      const bool plans = warp == kEpilogueWarps - 1;
      plan.draw_up(call_, place_, plans);
      if (warp == 2) wait_for_prior_kernels(), write_unowned_tokens(call_, place_);  // It loads no queries
      plan.for_each_list(call_, place_, plans,
                         [&](const WorkList& list, int first) { serve(list, first, warp); });
    } else {
      warm_parameters(call_);
      plan.draw_up(call_, place_, false);
      plan.for_each_list(call_, place_, false, [&](const WorkList& list, int first) {
        attend(list, first, warp - kEpilogueWarps);
      });
    }
  }

 private:
  __device__ int ring_bytes() const { return call_.stages * kStageBytes; }

  __device__ Result* results_of(int math_warp) const {
    char* first = dynamic_shared() + sizeof(Control) + call_.step_tiles * ring_bytes();
    return reinterpret_cast<Result*>(first) + math_warp * call_.block_rows;
  }

  // The math warps' side.

  __device__ void attend(const WorkList& list, int first, int warp) const {
    const SharedAddress ring = pinned(shared_address(&control_ + 1) + warp * ring_bytes());
    Feeder<Cache, kHeadSize> feeder = {
        call_,
        {lane_id() < kTileKeys ? call_.k : call_.v, place_.kv_head, sizeof(Cache), lead_},
        {call_, list, warp, lane_id() % kTileKeys}};
    const uint32_t key_offset = pinned(Math::key_offset()),
                   value_offset = pinned(Math::value_offset() + kTileBytes);
    if (first == 0) wait_for_prior_kernels();
    feeder.finder.fetch_page();
#pragma unroll 1
    for (SharedAddress stage = ring; stage < ring + ring_bytes(); stage += kStageBytes) {
      feeder.template copy<false>(stage);
      feeder.template copy<true>(stage + kTileBytes);
    }

    SharedAddress stage = ring;
    const uint32_t stage_toggle = ring ^ (ring + ring_bytes() - kStageBytes);
    for (int number = first; number < first + list.count; ++number) {
      const Segment& segment = list.segments[number - first];
      const Staged& queries = control_.queries[number & 1];
      const SharedAddress q = pinned(shared_address(queries.rows) + Math::query_offset());
      const RowRules* rules = queries.rules + pinned(2 * quad_lane());
      ScoredSteps<kTileKeys> steps = {{call_, segment, segment.first_tile_of(call_, warp), segment.end_tile}};
      WarpState<Cache, kHeadSize, kN8s> state;
      control_.queries_full[number & 1].wait(number >> 1 & 1);

      for (; steps.tile < steps.end_tile; steps.next()) {
        // Each half of a stage is refilled as soon as it has been read, so nearly all of the ring is in
        // flight.
        float scores[kN8s][4];
        wait_for_oldest_half();
        // Zeros in q would not hide a NaN in the overhang. A branch costs time, but saves registers.
        if (Math::kIsFp8 && (kHeadSize != 384 || call_.overhang)) {
          const int byte = lead_ ? 0 : call_.head_size;
          const uint32_t overhang = Math::Tile::offset(lane_id(), byte / 16) + byte % 16;
          if (lane_id() < kTileKeys && call_.overhang) store_shared(stage + overhang, uint2{});
          __syncwarp();
        }
        Math::score(stage + key_offset, q, scores);
        __syncwarp();
        feeder.template copy<false>(stage);

        steps.to_logits(
            scores, [&](int i) -> const RowRules& { return rules[i / 4 * kN8Rows + i % 2]; }, quad_id(),
            [](int i) { return i % 4 / 2 * 8; });
        state.weigh(scores);

        wait_for_oldest_half();
        Math::accumulate(stage + value_offset, scores, state.out);
        __syncwarp();
        feeder.template copy<true>(stage + kTileBytes);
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

  // The epilogue warps' side. They keep the queries two segments ahead.

  __device__ void serve(const WorkList& list, int first, int warp) const {
    Loader loader = {call_, place_};
    if (first == 0) wait_for_prior_kernels();
    for (int i = -2; i < list.count; ++i) {
      const int number = first + i;
      const bool loads_ahead =
          (Loader::kWarps > 1 ? warp < Loader::kWarps : warp == (number & 1)) && i + 2 < list.count;
      Staged& queries = control_.queries[number & 1];
      if (loads_ahead) loader.fetch(list.segments[i + 2], i < 0);
      if (i >= 0) {
        const bool writes = control_.plan.holds(list);
        if (Loader::kHasNewKey) sync_group(1, kEpilogueThreads);  // It comes after the queries
        control_.results_full.wait(number & 1);
        if (writes) write_results(list.segments[i], queries);
        control_.results_free.arrive();
        if (loads_ahead) control_.results_free.wait(number & 1);  // Until all are done with these queries
      }
      if (loads_ahead) loader.store(queries, list.segments[i + 2], control_.queries_full[number & 1]);
    }
  }

  __device__ void write_results(const Segment& segment, const Staged& queries) const {
    constexpr int kThreadsPerRow = kHeadSize > 256 ? kEpilogueThreads : kHeadSize / 4;
    const int rows = min(kRows, segment.request.q_len * call_.group.value - place_.first_row);
    const int column = threadIdx.x % kThreadsPerRow * 4;
    if (column >= call_.head_size) return;
#pragma unroll kN8s
    for (int row = threadIdx.x / kThreadsPerRow; row < rows; row += kEpilogueThreads / kThreadsPerRow) {
      Partial<> parts[kMaxMathWarps], total;
      if constexpr (Loader::kHasNewKey) total = queries.new_key(row, column);
#pragma unroll
      for (int warp = 0; warp < kMaxMathWarps; ++warp) {
        const Result& result = results_of(warp)[row];
        if (warp < call_.step_tiles)
          parts[warp] = {result.softmax, {at<float4>(&result.values[lead_ + column])}};
      }
      total.add(parts);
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

  const typename Loader::Call& call_;
  Control& control_ = at<Control>(dynamic_shared());
  const Place place_ = {int(blockIdx.x), int(blockIdx.y) * kRows, int(blockIdx.z)};
  const int lead_ = Math::kIsFp8 ? call_.lead_bytes(place_.kv_head) : 0;
};

template <class Block, class Call>
__global__ void __maxnreg__(Block::kMaxRegisters) few_rows_decode_kernel(const __grid_constant__ Call call) {
  Block(call).run();
}

// Enough to keep memory busy. More only lengthens its queues, and measures slower.
constexpr int kBytesInFlight = 64 * 1024;

// The most warps that shared memory holds.
template <class Block>
void choose_rings(DecodeCall& call, int rows, const Gpu& gpu) {
  for (call.step_tiles = Block::kMaxMathWarps; call.step_tiles > 0; call.step_tiles /= 2) {
    for (call.stages = call.step_tiles * Block::kStageBytes < kBytesInFlight ? 2 : 1; call.stages > 0;
         --call.stages) {
      if (Block::shared_bytes(call.step_tiles, call.stages, rows) <= gpu.device.max_shared_bytes) return;
    }
  }
  fail("decodeops: this GPU has too little shared memory for fp32 attention with head size ", call.head_size,
       "; the limit is 384");
}

template <class Cache, int kHeadSize, int kN8s = 1, class Loader = QueryLoader<Cache, kHeadSize, kN8s>>
void launch_few_rows(typename Loader::Call& call, const Gpu& gpu) {
  if constexpr (kN8s == 1 && kHeadSize <= 256 && sizeof(Cache) < 4 &&
                std::is_same_v<typename Loader::Call, DecodeCall>) {
    if (call.query_rows() > kN8Rows) return launch_few_rows<Cache, kHeadSize, 2>(call, gpu);
  }
  using Block = DecodeBlock<Cache, kHeadSize, kN8s, Loader>;
  call.block_rows = static_cast<int>(std::min<int64_t>(call.query_rows(), kN8s * kN8Rows));
  // The number of warps sets the order of the sums, so under batch_invariant the rows must not change it.
  choose_rings<Block>(call, call.batch_invariant ? kN8s * kN8Rows : call.block_rows, gpu);

  call.segment_cost = 2, call.min_share = 4;
  const int row_groups = plan_pieces(call, kN8s * kN8Rows);
  plan_splits(call, call.kv_heads * row_groups, gpu);
  const int shared_bytes = std::max(Block::shared_bytes(call.step_tiles, call.stages, call.block_rows),
                                    gpu.device.solitary_shared_bytes());
  // Heads vary fastest, so blocks that run together read neighbouring bytes of the cache.
  const dim3 grid(call.kv_heads, row_groups, call.workers.value);
  launch<few_rows_decode_kernel<Block, typename Loader::Call>>(
      gpu, {grid, kEpilogueThreads + call.step_tiles * kWarpSize, shared_bytes}, call);
  merge_splits(call, gpu);
}

template <class Cache>
void launch_few_rows(DecodeCall& call, const Gpu& gpu) {
  if (call.head_size <= 64) return launch_few_rows<Cache, 64>(call, gpu);
  if (call.head_size <= 128) return launch_few_rows<Cache, 128>(call, gpu);
  if (call.head_size <= 256) return launch_few_rows<Cache, 256>(call, gpu);
  if (call.head_size <= 384) return launch_few_rows<Cache, 384>(call, gpu);
  return launch_few_rows<Cache, 512>(call, gpu);
}

}  // namespace decodeops::attention
