// The attention kernel. docs/attention-kernel.md explains its shape.
//
// A block serves one KV head, up to 32 of its query rows, and one share of the batch's keys. Its warps take
// turns at the share's tiles. Each streams its own through a private ring, and they meet only at the end of
// a segment, to add up their results.
#pragma once

#include <algorithm>

#include "attention/feeder.cuh"
#include "attention/result.cuh"
#include "device/launch.cuh"

namespace decodeops::attention {

constexpr int kMaxWarps = 8;

// One warp's attention over the tiles that it has seen of a segment.
template <class Cache, int kHeadSize, int kBands>
struct WarpState {
  using Math = Products<Cache, kHeadSize, kBands>;

  Softmax softmax[kBands][2];  // Each lane sums only its own keys until the end
  float out[kBands][Math::kBlocks][4] = {};

  // Turns logits into weights in place.
  __device__ void weigh(float (&logits)[kBands][4]) {
    bool exceeds = false;
#pragma unroll
    for (int i = 0; i < 4 * kBands; ++i) exceeds |= logits[i / 4][i % 4] > softmax[i / 4][i % 2].max;
    if (__any_sync(kAllLanes, exceeds)) raise_maxima(logits);
#pragma unroll
    for (int i = 0; i < 4 * kBands; ++i) {
      Softmax& row = softmax[i / 4][i % 2];
      logits[i / 4][i % 4] = fast_exp2(logits[i / 4][i % 4] - row.max);
      row.sum = __fadd_rn(row.sum, logits[i / 4][i % 4]);
    }
  }

 private:
  __device__ void raise_maxima(const float (&logits)[kBands][4]) {
#pragma unroll
    for (int i = 0; i < 2 * kBands; ++i) {
      const int band = i / 2, j = i % 2;
      Softmax& row = softmax[band][j];
      const float max = fmaxf(row.max, max_lanes<4>(fmaxf(logits[band][j], logits[band][2 + j])));
      const float factor = fast_exp2(row.max - max);
      row = {max, __fmul_rn(row.sum, factor)};
#pragma unroll
      for (int block = 0; block < Math::kBlocks; ++block) {
        out[band][block][j] *= factor;
        out[band][block][2 + j] *= factor;
      }
    }
  }
};

// A warp's result for one query row, on its way to the block's sum. Its size spreads rows over the banks.
template <int kHeadSize>
struct alignas(16) MergeRow {
  float values[kHeadSize];
  Softmax softmax;
};

template <class Cache, int kHeadSize, int kBands>
class DecodeBlock {
  using Math = Products<Cache, kHeadSize, kBands>;
  using State = WarpState<Cache, kHeadSize, kBands>;
  using Staged = Queries<Cache, kHeadSize, kBands>;
  using Tile = typename Math::Tile;

  static constexpr int kTileBytes = kTileKeys * kHeadSize * sizeof(Cache);
  static constexpr int kStages = std::max(1, TUNE_RING / (2 * kTileBytes));
  static constexpr int kRingBytes = kStages * 2 * kTileBytes;

 public:
  static constexpr int shared_bytes(int warps, int merge_rows) {
    return warps * (kRingBytes + merge_rows * sizeof(MergeRow<kHeadSize>)) + 2 * sizeof(Staged);
  }

  __device__ explicit DecodeBlock(const DecodeCall& call)
      : call_(call),
        warp_(warp_id()),
        kv_head_(blockIdx.x),
        first_row_(blockIdx.y * Staged::kRows),
        ring_(dynamic_shared() + warp_ * kRingBytes),
        staged_(reinterpret_cast<Staged*>(dynamic_shared() + warp_count() * kRingBytes)),
        merge_buffer_(reinterpret_cast<MergeRow<kHeadSize>*>(staged_ + 2)) {}

  __device__ void run() {
    const int worker = blockIdx.z;
    Walk walk(find_share(call_, worker), worker, warp_, first_row_);
    Segment segment;
    if (!walk.next(call_, segment)) return;

    Feeder<Cache, kHeadSize> feeder(call_, walk, segment, kv_head_);
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) {
      feeder.copy_keys(keys(stage));
      feeder.copy_values(values(stage));
    }
    staged_[0].stage(call_, segment.request, kv_head_, first_row_, warp_);
    __syncthreads();

    int stage = 0;
    for (int buffer = 0;; buffer ^= 1) {
      const Staged& queries = staged_[buffer];
      State state;
      for (; segment.has_tile(); segment.step(call_), stage = (stage + 1) % kStages) {
        // A half of a stage is refilled as soon as it has been read, so nearly all of the ring is in flight.
        float scores[kBands][4];
        wait_for_oldest_tile();
        Math::score(keys(stage), queries.rows[0], scores);
        __syncwarp();
        feeder.copy_keys(keys(stage));

        to_logits(queries, segment, scores);
        state.weigh(scores);

        wait_for_oldest_tile();
        Math::accumulate(values(stage), scores, state.out);
        __syncwarp();
        feeder.copy_values(values(stage));
      }

      const Segment finished = segment;
      const bool more = walk.next(call_, segment);
      if (more) staged_[buffer ^ 1].stage(call_, segment.request, kv_head_, first_row_, warp_);
      write_results(finished, state);
      if (!more) return;
    }
  }

 private:
  __device__ Tile keys(int stage) const { return {ring_ + stage * 2 * kTileBytes}; }
  __device__ Tile values(int stage) const { return {ring_ + stage * 2 * kTileBytes + kTileBytes}; }

  __device__ static void wait_for_oldest_tile() {
    wait_for_copies<2 * kStages - 1>();
    __syncwarp();
  }

  __device__ void to_logits(const Staged& queries, const Segment& segment, float (&scores)[kBands][4]) const {
    const auto rules = [&](int i) -> const RowRules& {
      return queries.rules[i / 4 * kBandRows + 2 * quad_lane() + i % 2];
    };
#pragma unroll
    for (int i = 0; i < 4 * kBands; ++i)
      scores[i / 4][i % 4] = __fmul_rn(scores[i / 4][i % 4], rules(i).scale);
    if (is_plain(call_, segment.request, segment.tile)) return;
#pragma unroll
    for (int i = 0; i < 4 * kBands; ++i) {
      const int key = segment.tile * kTileKeys + quad_id() + i % 4 / 2 * 8;
      scores[i / 4][i % 4] = rules(i).logit(call_, segment.request.prefix(), key, scores[i / 4][i % 4]);
    }
  }

  // Adds up the warps' results a band at a time, since the rings beside the buffer are still filling.
  __device__ void write_results(const Segment& segment, const State& state) const {
    const int rows = min(Staged::kRows, segment.request.q_len * call_.group.value - first_row_);
#pragma unroll 1
    for (int first = 0; first < rows; first += kBandRows) {
      __syncthreads();
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        if (band * kBandRows == first) share_band(state.softmax[band], state.out[band]);
      }
      __syncthreads();
      constexpr int kThreadsPerRow = kHeadSize / 4;
#pragma unroll 1
      for (int i = threadIdx.x; i < min(kBandRows, rows - first) * kThreadsPerRow; i += blockDim.x) {
        const int row = i / kThreadsPerRow, column = i % kThreadsPerRow * 4;
        if (column < call_.head_size)
          write_columns(segment, RowName(call_, kv_head_, first_row_ + first + row), row, column);
      }
    }
  }

  __device__ void share_band(const Softmax (&softmax)[2], const float (&out)[Math::kBlocks][4]) const {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const float sum = sum_lanes<4>(softmax[j].sum);
      const int row = 2 * quad_lane() + j;
      if (row >= call_.merge_rows) continue;
      MergeRow<kHeadSize>& mine = merge_buffer_[warp_ * call_.merge_rows + row];
      if (quad_id() == 0) mine.softmax = {softmax[j].max, sum};
#pragma unroll
      for (int i = 0; i < 2 * Math::kBlocks; ++i) {
        mine.values[Math::out_column(i / 2, i % 2)] = out[i / 2][i % 2 * 2 + j] * (1 / Math::kWeightScale);
      }
    }
  }

  __device__ void write_columns(const Segment& segment, RowName name, int row, int column) const {
    const HeadTerms terms(call_, name.head);
    const auto of_warp = [&](int warp) -> MergeRow<kHeadSize>& {
      return merge_buffer_[warp * call_.merge_rows + row];
    };
    Partial total;
#pragma unroll
    for (int warp = 0; warp < kMaxWarps; ++warp) {
      if (warp < warp_count()) total.softmax.max = fmaxf(total.softmax.max, of_warp(warp).softmax.max);
    }
#pragma unroll
    for (int warp = 0; warp < kMaxWarps; ++warp) {
      if (warp < warp_count()) total.add({of_warp(warp).softmax, at<float4>(&of_warp(warp).values[column])});
    }
    if (segment.request.is_broken) total.softmax.sum = NAN;

    if (segment.slot == Segment::kWhole) {
      finish_result(call_, segment.request.q_begin + name.q_token, name.head, column, terms, total);
    } else {
      const int64_t partial = call_.partial_row(segment.slot, name.q_token, name.head);
      at<float4>(&call_.partial_values[partial * call_.head_size + column]) = total.values;
      if (column == 0) call_.partial_softmax[partial] = total.softmax;
    }
  }

  const DecodeCall& call_;
  const int warp_, kv_head_, first_row_;
  char* const ring_;
  Staged* const staged_;  // Two: the next segment's are loaded while slower warps finish this one
  MergeRow<kHeadSize>* const merge_buffer_;  // [warp, merge_rows]
};

// Lengths, tables and queries are each a link in the chain of loads that starts the kernel.
__device__ inline void prefetch_small_inputs(const DecodeCall& call) {
  const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const int64_t thread = int64_t{threadIdx.x} * (gridDim.x * gridDim.y * gridDim.z) + block;
  const auto prefetch = [&](const Indices& indices, int64_t count) {
    if (indices.data && thread * 64 < count * (4 << indices.is_64_bit)) {
      prefetch_line(static_cast<const char*>(indices.data) + thread * 64);
    }
  };
  prefetch(call.table.lengths, call.requests);
  prefetch(call.table.indptr, call.requests + 1);
  prefetch(call.q_indptr, call.requests + 1);
  const int64_t entries = call.table.width + (call.requests - 1) * call.table.row_stride;
  if (entries <= 1 << 17) prefetch(call.table.pages, entries);  // A larger table is mostly unused
}

template <class Cache, int kHeadSize, int kBands>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, kHeadSize* kBands <= 128 ? 2 : 1)
    decode_kernel(const __grid_constant__ DecodeCall call) {
  prefetch_small_inputs(call);
  wait_for_prior_kernels();
  let_next_kernel_start();  // Only now: merge_splits reads the lengths before its own wait
  DecodeBlock<Cache, kHeadSize, kBands>(call).run();
}

// Fills in how the keys are shared out, and allocates the partial results.
void plan_splits(DecodeCall& call, int blocks_per_worker, const Gpu& gpu);

template <class Cache, int kHeadSize>
constexpr int kMaxBands = std::is_same_v<Cache, float> ? 1 : std::min(4, 512 / kHeadSize);  // 128 registers

template <class Cache, int kHeadSize, int kBands = 1>
void launch_decode(DecodeCall& call, const Gpu& gpu) {
  const int rows = call.group.value * call.max_q_len;
  if constexpr (kBands < kMaxBands<Cache, kHeadSize>) {
    if (rows > kBands * kBandRows) return launch_decode<Cache, kHeadSize, 2 * kBands>(call, gpu);
  }

  // The number of warps sets the order of the sums, so it must not depend on the number of rows.
  using Largest = DecodeBlock<Cache, kHeadSize, kMaxBands<Cache, kHeadSize>>;
  int warps = tune("WARPS", kMaxWarps);
  while (warps > 1 && Largest::shared_bytes(warps, kBandRows) > gpu.device.max_shared_bytes) warps /= 2;

  call.merge_rows = std::min(rows, kBandRows);
  const int shared_bytes = DecodeBlock<Cache, kHeadSize, kBands>::shared_bytes(warps, call.merge_rows);
  if (shared_bytes > gpu.device.max_shared_bytes) {
    throw std::runtime_error(
        "decodeops: this GPU has too little shared memory for fp32 attention with head size " +
        std::to_string(call.head_size) + "; the limit is 256");
  }
  const int row_groups = ceil_div(rows, kBands * kBandRows);
  plan_splits(call, call.kv_heads * row_groups, gpu);
  // Heads vary fastest, so blocks that run together read neighbouring bytes of the cache.
  const dim3 grid(call.kv_heads, row_groups, call.workers);
  launch<decode_kernel<Cache, kHeadSize, kBands>>(gpu, {grid, warps * kWarpSize, shared_bytes}, call);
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
