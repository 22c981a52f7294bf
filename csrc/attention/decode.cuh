// The attention kernel. docs/attention-kernel.md explains its shape.
//
// A block serves one KV head, up to 32 of its query rows, and one share of the batch's keys. Its math warps
// take turns at the share's tiles, each streaming its own through a private ring. Four steward warps do
// everything else beside them: they list the segments, load the next queries, and add up finished results.
#pragma once

#include <algorithm>

#include "attention/feeder.cuh"
#include "attention/queries.cuh"
#include "attention/warp_state.cuh"
#include "device/launch.cuh"

namespace decodeops::attention {

constexpr int kStewardWarps = 4;
constexpr int kStewardThreads = kStewardWarps * kWarpSize;

template <class Cache, int kHeadSize, int kBands>
class DecodeBlock {
  using Math = Products<Cache, kHeadSize, kBands>;
  static constexpr int kRows = kBands * kBandRows;
  using Staged = Queries<Math, kRows>;
  using Loader = QueryLoader<Math, kHeadSize, kRows, kStewardThreads>;
  using Result = WarpResult<kHeadSize>;

  static constexpr int kTileBytes = kTileKeys * kHeadSize * sizeof(Cache);

  // Shared memory holds this, the rings, and the math warps' results. Segments are numbered from the block's
  // start, and each is one phase of `results_full` and `results_free`.
  struct alignas(128) Control {
    Agenda guess, agenda;
    bool guess_holds;
    Staged queries[2];
    Barrier queries_full[2], results_full, results_free;
  };

 public:
  // A warp with 128 accumulators needs all 255 registers, which only a block of eight warps can have.
  static constexpr int kMaxMathWarps = kHeadSize * kBands <= 256 && kBands < 4 ? 8 : 4;

  // Where the accumulators allow, a quarter of the registers are left for merge_splits to wait in.
  static constexpr int kMaxRegisters = kMaxMathWarps == 4 ? 255 : kHeadSize * kBands <= 128 ? 128 : 168;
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
    const int warp = warp_id(), worker = blockIdx.z;
    if (threadIdx.x == kWarpSize) {
      control_.queries_full[0].init(kStewardThreads);
      control_.queries_full[1].init(kStewardThreads);
      control_.results_full.init(call_.math_warps * kWarpSize);
      control_.results_free.init(kStewardThreads);
    }
    warp < kStewardWarps ? run_steward(warp == kStewardWarps - 1, worker) : run_math(warp - kStewardWarps);
  }

 private:
  // The first agenda is guessed from the lengths as they stand before the kernels ahead have finished.
  // Loads start on the guess while it is checked, and start again in the rare case that it was wrong.
  __device__ void wait_for_guess_and_inputs() const {
    sync_warps();
    wait_for_prior_kernels();
    let_next_kernel_start();  // Only now: merge_splits reads the lengths before its own wait
  }

  __device__ void run_math(int warp) const {
    wait_for_guess_and_inputs();
    bool is_guess = true;
    for (int first = 0;; is_guess = false) {
      const Agenda& agenda = is_guess ? control_.guess : control_.agenda;
      if (!attend(agenda, is_guess, warp, first)) continue;
      if (agenda.is_last) return;
      first += agenda.count;
      sync_warps();
      sync_warps();  // Between the two, the next agenda is written
    }
  }

  __device__ void run_steward(bool plans, int worker) const {
    Loader loader(call_, kv_head_, first_row_);
    Line line;
#pragma unroll 1
    for (int is_guess = 1; is_guess >= 0; --is_guess) {
      if (!is_guess) {
        wait_for_guess_and_inputs();
        if (control_.guess.count > 0) loader.fetch(control_.guess.segments[0].request);
      }
      if (!plans) continue;
      line = Line::near_share(call_, worker);
      (is_guess ? control_.guess : control_.agenda).fill(call_, line, worker, first_row_);
    }
    if (plans) {
      __syncwarp();
      const bool holds = control_.agenda.equals(control_.guess);
      if (lane_id() == 0) control_.guess_holds = holds;
    }
    loader.load_head_terms();
    sync_warps();

    const Agenda& agenda = control_.agenda;
    for (int first = 0, fetched = control_.guess_holds;; fetched = false) {
      serve(loader, first, fetched);
      if (agenda.is_last) return;
      first += agenda.count;
      sync_warps();
      if (plans) control_.agenda.fill(call_, line, worker, first_row_);
      sync_warps();
    }
  }

  __device__ int ring_bytes() const { return call_.stages * 2 * kTileBytes; }

  __device__ Result* results_of(int math_warp) const {
    char* first = dynamic_shared() + sizeof(Control) + call_.math_warps * ring_bytes();
    return reinterpret_cast<Result*>(first) + math_warp * call_.merge_rows;
  }

  // The math warps' side.

  // Returns false, having only copied, if the agenda was a wrong guess.
  __device__ bool attend(const Agenda& agenda, bool is_guess, int warp, int first) const {
    const SharedAddress ring = pinned(shared_address(&control_ + 1) + warp * ring_bytes());
    Feeder<Cache, kHeadSize> feeder(call_, agenda, warp, kv_head_);
#pragma unroll 1
    for (SharedAddress stage = ring; stage < ring + ring_bytes(); stage += 2 * kTileBytes) {
      feeder.copy_keys(stage);
      feeder.copy_values(stage + kTileBytes);
    }

    if (is_guess) {
      sync_warps();
      if (!control_.guess_holds) {
        wait_for_copies<0>();
        return false;
      }
    }

    const uint32_t key_offset = pinned(Math::key_offset()),
                   value_offset = pinned(Math::value_offset() + kTileBytes);
    SharedAddress stage = ring;
    const uint32_t stage_toggle = ring ^ (ring + ring_bytes() - 2 * kTileBytes);
    for (int number = first; number < first + agenda.count; ++number) {
      const Segment& segment = agenda.segments[number - first];
      const Staged& queries = control_.queries[number & 1];
      const SharedAddress q = pinned(shared_address(queries.rows) + Math::query_offset());
      const RowRules* rules = queries.rules + pinned(2 * quad_lane());
      const PlainTiles plain(call_, segment.request);
      WarpState<Cache, kHeadSize, kBands> state;
      control_.queries_full[number & 1].wait(number >> 1 & 1);

      for (int tile = segment.first_tile_of(call_, warp), end = segment.end_tile; tile < end;
           tile = tile_after(call_, tile)) {
        // Each half of a stage is refilled as soon as it has been read, so nearly all of the ring is in
        // flight.
        float scores[kBands][4];
        wait_for_oldest_half();
        Math::score(stage + key_offset, q, scores);
        __syncwarp();
        feeder.copy_keys(stage);

        to_logits(scores, rules, segment, tile, plain.contain(tile));
        state.weigh(scores);

        wait_for_oldest_half();
        Math::accumulate(stage + value_offset, scores, state.out);
        __syncwarp();
        feeder.copy_values(stage + kTileBytes);
        stage ^= stage_toggle;
      }

      if (number > 0) control_.results_free.wait(~number & 1);
      state.store(results_of(warp), call_.merge_rows);
      control_.results_full.arrive();
    }
    return true;
  }

  __device__ void wait_for_oldest_half() const {
    wait_for_copies<3>();
    if (call_.stages == 1) wait_for_copies<1>();
    __syncwarp();
  }

  __device__ void to_logits(float (&scores)[kBands][4], const RowRules* rules, const Segment& segment,
                            int tile, bool is_plain) const {
    const auto for_each = [&](auto map) {
#pragma unroll
      for (int i = 0; i < 4 * kBands; ++i) {
        float& score = scores[i / 4][i % 4];
        score = map(score, rules[i / 4 * kBandRows + i % 2], tile * kTileKeys + quad_id() + i % 4 / 2 * 8);
      }
    };
    for_each([](float score, const RowRules& row, int) { return __fmul_rn(score, row.scale); });
    if (call_.soft_cap > 0) {
      const float cap = call_.soft_cap * kLog2E;
      for_each(
          [&](float score, const RowRules&, int) { return __fmul_rn(cap, tanhf(__fdividef(score, cap))); });
    }
    if (is_plain) return;
    const int prefix = segment.request.prefix();
    for_each([&](float score, const RowRules& row, int key) { return row.logit(call_, prefix, key, score); });
  }

  // The stewards' side. They keep the queries two segments ahead.

  __device__ void serve(Loader& loader, int first, bool first_is_fetched) const {
    const Agenda& agenda = control_.agenda;
    for (int i = -2; i < agenda.count; ++i) {
      const int number = first + i;
      Staged& queries = control_.queries[number & 1];
      if (i + 2 < agenda.count && (i > -2 || !first_is_fetched)) loader.fetch(agenda.segments[i + 2].request);
      if (i >= 0) {
        control_.results_full.wait(number & 1);
        write_results(agenda.segments[i], queries);
        control_.results_free.arrive();
      }
      if (i + 2 < agenda.count) {
        if (i >= 0) control_.results_free.wait(number & 1);  // The other stewards are done with these queries
        loader.store(queries, agenda.segments[i + 2].request);
        control_.queries_full[number & 1].arrive();
      }
    }
  }

  __device__ void write_results(const Segment& segment, const Staged& queries) const {
    constexpr int kThreadsPerRow = kHeadSize / 4;
    const int rows = min(kRows, segment.request.q_len * call_.group.value - first_row_);
    const int column = threadIdx.x % kThreadsPerRow * 4;
    if (column >= call_.head_size) return;
#pragma unroll 1
    for (int row = threadIdx.x / kThreadsPerRow; row < rows; row += kStewardThreads / kThreadsPerRow) {
      Partial total = sum_of_warps(row, column);
      if (segment.request.is_broken) total.softmax.sum = NAN;
      const Destination& to = queries.destinations[row];
      if (segment.slot == Segment::kWhole) {
        finish_result(call_, to, column, total);
      } else {
        const int64_t partial = call_.partial_row(segment.slot, to.token - segment.request.q_begin, to.head);
        at<float4>(&call_.partial_values[partial * call_.head_size + column]) = total.values;
        if (column == 0) call_.partial_softmax[partial] = total.softmax;
      }
    }
  }

  __device__ Partial sum_of_warps(int row, int column) const {
    Partial parts[kMaxMathWarps];
#pragma unroll
    for (int warp = 0; warp < kMaxMathWarps; ++warp) {
      const Result& result = results_of(warp)[row];
      if (warp < call_.math_warps) parts[warp] = {result.softmax, at<float4>(&result.values[column])};
    }
    Partial total;
    total.add(parts);
    total.scale_values(1 / Math::kWeightScale);
    return total;
  }

  const DecodeCall& call_;
  Control& control_;
  const int kv_head_, first_row_;
};

// The page table is the first link in the chain of loads after the wait.
__device__ inline void prefetch_page_table(const DecodeCall& call) {
  const int64_t byte = (int64_t{blockIdx.z} * blockDim.x + threadIdx.x) * 64;
  const PageTable& table = call.table;
  const int64_t entries = table.width + (call.requests - 1) * table.row_stride;
  if (table.pages.data && byte < entries * (4 << table.pages.is_64_bit))
    prefetch_line(static_cast<const char*>(table.pages.data) + byte);
}

template <class Cache, int kHeadSize, int kBands>
__global__ void __maxnreg__((DecodeBlock<Cache, kHeadSize, kBands>::kMaxRegisters))
    decode_kernel(const __grid_constant__ DecodeCall call) {
  if (blockIdx.x == 0) prefetch_page_table(call);
  DecodeBlock<Cache, kHeadSize, kBands>(call).run();
}

// Fills in how the keys are shared out, and allocates the partial results.
void plan_splits(DecodeCall& call, int blocks_per_worker, const Gpu& gpu);

// The most bands whose accumulators fit in so many registers.
template <class Cache, int kHeadSize>
constexpr int bands_within(int registers) {
  return std::is_same_v<Cache, float> ? 1 : std::clamp(4 * registers / kHeadSize, 1, 4);
}

// The most warps, and then the deepest rings, that shared memory holds.
template <class Block>
void choose_rings(DecodeCall& call, int merge_rows, const Gpu& gpu) {
  for (call.math_warps = Block::kMaxMathWarps; call.math_warps > 0; call.math_warps /= 2) {
    for (call.stages = tune("STAGES", call.math_warps * Block::kStageBytes < 64 * 1024 ? 2 : 1);
         call.stages > 0; --call.stages) {
      if (Block::shared_bytes(call.math_warps, call.stages, merge_rows) <= gpu.device.max_shared_bytes)
        return;
    }
  }
  throw std::runtime_error(
      "decodeops: this GPU has too little shared memory for fp32 attention with head size " +
      std::to_string(call.head_size) + "; the limit is 256");
}

template <class Cache, int kHeadSize, int kBands = 1>
void launch_decode(DecodeCall& call, const Gpu& gpu) {
  // The number of warps sets the order of the sums, so under batch_invariant the rows must not change it.
  constexpr int kInvariantBands = std::min(2, bands_within<Cache, kHeadSize>(64));
  const int rows = call.group.value * call.max_q_len;
  if constexpr (kBands < bands_within<Cache, kHeadSize>(128)) {
    if (rows > kBands * kBandRows && (kBands < kInvariantBands || !call.batch_invariant)) {
      return launch_decode<Cache, kHeadSize, 2 * kBands>(call, gpu);
    }
  }
  using Block = DecodeBlock<Cache, kHeadSize, kBands>;
  call.merge_rows = std::min(rows, kBands * kBandRows);
  if (call.batch_invariant) {
    choose_rings<DecodeBlock<Cache, kHeadSize, kInvariantBands>>(call, kInvariantBands * kBandRows, gpu);
  } else {
    choose_rings<Block>(call, call.merge_rows, gpu);
  }

  const int row_groups = ceil_div(rows, kBands * kBandRows);
  plan_splits(call, call.kv_heads * row_groups, gpu);
  // Memory serves every multiprocessor at the same rate, so two blocks on one would finish late. Asking for
  // more than half of its shared memory rules that out.
  const int shared_bytes = std::max(Block::shared_bytes(call.math_warps, call.stages, call.merge_rows),
                                    gpu.device.max_shared_bytes / 2 + 1024);
  // Heads vary fastest, so blocks that run together read neighbouring bytes of the cache.
  const dim3 grid(call.kv_heads, row_groups, call.workers.value);
  launch<decode_kernel<Cache, kHeadSize, kBands>>(
      gpu, {grid, kStewardThreads + call.math_warps * kWarpSize, shared_bytes}, call);
}

// Each cache dtype is instantiated in a file of its own, so that they compile in parallel.
template <class Cache>
void launch_decode(DecodeCall& call, const Gpu& gpu) {
  if (call.head_size <= 64) return launch_decode<Cache, 64>(call, gpu);
  if (call.head_size <= 128) return launch_decode<Cache, 128>(call, gpu);
  if (call.head_size <= 256) return launch_decode<Cache, 256>(call, gpu);
  return launch_decode<Cache, 512>(call, gpu);
}

}  // namespace decodeops::attention
