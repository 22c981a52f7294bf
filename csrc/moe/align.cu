// moe_align: a stable counting sort of the pairs by expert, in one launch. A thread places one pair. Where
// there are several blocks, each counts the others' pairs for itself, which is quicker than a second launch.
#include <algorithm>

#include "device/launch.cuh"
#include "device/memory.cuh"
#include "device/warp.cuh"
#include "moe/kernels.h"

namespace decodeops::moe {
namespace {

constexpr int kMaxThreads = kMaxExperts;
constexpr int kPaddingThreads = 512;  // The least, if there is padding to write
constexpr int kPaddingLanes = 8;      // That write one expert's
constexpr int kLoadsInFlight = 8;

struct Call : AlignParams {
  Divisor per_token, per_block;
  int pair_count = 0;
  int pair_warps = 0;   // Of a block, that may have pairs
  int expert_bits = 0;  // Enough to count to `experts`
};

// Shared memory. The tables are indexed by expert.
struct Tables {
  int* warp_rows;     // The rows of each warp's experts together
  int* first_row;     // For this block's pairs
  int2* padding;      // Where it starts and ends
  uint32_t* earlier;  // Pairs in the blocks before this one
  uint32_t* later;    // Pairs in the blocks after this one
  uint16_t* by_warp;  // [warp, expert]: pairs in that warp, and then in the block's warps before it

  __device__ explicit Tables(int experts)
      : warp_rows(reinterpret_cast<int*>(dynamic_shared())),
        first_row(warp_rows + kWarpSize + 2 * experts),
        padding(reinterpret_cast<int2*>(warp_rows + kWarpSize)),
        earlier(reinterpret_cast<uint32_t*>(first_row + experts)),
        later(earlier + experts),
        by_warp(reinterpret_cast<uint16_t*>(later + experts)) {}

  __host__ __device__ static int words_of_counts(const Call& call) {
    return 2 * call.experts + ceil_div(call.pair_warps * call.experts, 2);
  }

  static int bytes(const Call& call) { return 4 * (kWarpSize + 3 * call.experts + words_of_counts(call)); }
};

__device__ inline int64_t place_of_id(const Call& call, int pair) {
  const int token = call.per_token.divide(pair);
  return token * call.ids.stride + (pair - token * call.top_k);
}

// The local number of an expert, or `experts` for one that lives elsewhere.
__device__ inline int local_expert(const Call& call, int id) {
  return min(static_cast<uint32_t>(id) - call.first_expert, static_cast<uint32_t>(call.experts));
}

// Integer sums do not depend on the order in which the atomics land.
__device__ inline void count_pairs(const Call& call, int begin, int end, uint32_t* counts) {
  for (int first = begin + threadIdx.x; first < end; first += kLoadsInFlight * kMaxThreads) {
    PendingIndex ids[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int pair = first + i * kMaxThreads;
      ids[i].low = -1;
      if (pair < end) ids[i].fetch(call.ids.indices, place_of_id(call, pair));
    }
#pragma unroll
    for (const PendingIndex& id : ids) {
      const int expert = local_expert(call, id.get());
      if (expert < call.experts) atomicAdd(counts + expert, 1u);
    }
  }
}

// The lanes that hold the same expert. The instruction for this takes a turn for each distinct value.
__device__ inline uint32_t lanes_with(const Call& call, int expert) {
  uint32_t lanes = kAllLanes;
#pragma unroll 4
  for (int bit = 0; bit < call.expert_bits; ++bit) {
    const bool is_set = expert >> bit & 1;
    const uint32_t votes = __ballot_sync(kAllLanes, is_set);
    lanes &= is_set ? votes : ~votes;
  }
  return lanes;
}

// With a thread to each expert, turns the counts into places. Returns how many rows are in use.
__device__ inline int lay_out_experts(const Call& call, const Tables& tables) {
  const int expert = threadIdx.x;
  int count = 0;
  if (expert < call.experts) {
#pragma unroll 4
    for (int warp = 0; warp < call.pair_warps; ++warp) {
      uint16_t& entry = tables.by_warp[warp * call.experts + expert];
      const int in_warp = entry;
      entry = static_cast<uint16_t>(count);
      count += in_warp;
    }
    count += tables.earlier[expert] + tables.later[expert];
  }
  const int rows = call.per_block.divide(count + call.block_size - 1) * call.block_size;
  int end = inclusive_sum(rows), rows_in_use = 0;
  if (lane_id() == kWarpSize - 1) tables.warp_rows[threadIdx.x / kWarpSize] = end;
  __syncthreads();

#pragma unroll 4
  for (int warp = 0; warp * kWarpSize < call.experts; ++warp) {
    rows_in_use += tables.warp_rows[warp];
    if (warp < expert / kWarpSize) end += tables.warp_rows[warp];
  }
  if (expert < call.experts) {
    tables.first_row[expert] = end - rows + tables.earlier[expert];
    tables.padding[expert] = {end - rows + count, end};
    if (blockIdx.x == 0) call.offsets[expert + 1] = end;
    if (blockIdx.x == 0 && expert == 0) call.offsets[0] = 0;
  }
  return rows_in_use;
}

// Marks the rows and blocks that no pair goes to.
__device__ inline void mark_unused(const Call& call, const Tables& tables, int rows_in_use) {
  const int thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  const auto fill = [](int* array, int begin, int end, int step, int value) {
#pragma unroll 1
    for (int i = begin; i < end; i += step) array[i] = value;
  };
  fill(call.pairs, rows_in_use + thread, call.blocks * call.block_size, threads, call.pair_count);
  fill(call.block_experts, call.per_block.divide(rows_in_use) + thread, call.blocks, threads, -1);
  if (call.block_size == 1) return;
  for (int expert = thread / kPaddingLanes; expert < call.experts; expert += threads / kPaddingLanes) {
    const int2 padding = tables.padding[expert];
    fill(call.pairs, padding.x + thread % kPaddingLanes, padding.y, kPaddingLanes, call.pair_count);
  }
}

__global__ void __launch_bounds__(kMaxThreads) align_kernel(const __grid_constant__ Call call) {
  warm_parameters(call);
  const Tables tables(call.experts);
  const int first_pair = blockIdx.x * kMaxThreads, pair = first_pair + threadIdx.x;
  const int64_t place = place_of_id(call, pair);
  uint16_t* warp_counts = tables.by_warp + threadIdx.x / kWarpSize * call.experts;
  for (int i = threadIdx.x; i < Tables::words_of_counts(call); i += blockDim.x) tables.earlier[i] = 0;
  __syncthreads();
  wait_for_prior_kernels();
  let_next_kernel_start();

  PendingIndex id = {-1};
  if (pair < call.pair_count) id.fetch(call.ids.indices, place);
  if (gridDim.x > 1) {
    count_pairs(call, 0, first_pair, tables.earlier);
    count_pairs(call, first_pair + kMaxThreads, call.pair_count, tables.later);
  }
  const int expert = local_expert(call, id.get());
  const bool is_local = expert < call.experts;
  const uint32_t fellows = lanes_with(call, expert);
  const int rank_in_warp = __popc(fellows & ((1u << lane_id()) - 1));
  if (is_local && rank_in_warp == 0) warp_counts[expert] = static_cast<uint16_t>(__popc(fellows));
  __syncthreads();
  const int rows_in_use = lay_out_experts(call, tables);
  __syncthreads();

  const int row = is_local ? tables.first_row[expert] + warp_counts[expert] + rank_in_warp : -1;
  if (pair < call.pair_count) call.rows[pair] = row;
  if (is_local) {
    call.pairs[row] = pair;
    const int block = call.per_block.divide(row);
    if (row == block * call.block_size) call.block_experts[block] = expert;
  }
  mark_unused(call, tables, rows_in_use);
}

}  // namespace

void moe_align(const AlignParams& params, const Gpu& gpu) {
  Call call = {params, Divisor(params.top_k), Divisor(params.block_size), params.tokens * params.top_k};
  call.pair_warps = ceil_div(std::min(call.pair_count, kMaxThreads), kWarpSize);
  while (params.experts >> call.expert_bits) ++call.expert_bits;
  const int threads = std::max({call.pair_warps * kWarpSize, round_up(params.experts, kWarpSize),
                                params.block_size > 1 ? kPaddingThreads : 0});
  const dim3 grid(std::max(ceil_div(call.pair_count, kMaxThreads), 1));
  launch<align_kernel>(gpu, {grid, threads, Tables::bytes(call)}, call);
}

}  // namespace decodeops::moe
