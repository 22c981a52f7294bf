// indexer_logits: scores every key of a paged FP8 cache for each query token.
//
// A group is one token, or two of a request, which then share the loads of their keys. The groups' tiles of
// 64 keys are laid end to end, and each block takes an equal share. A block is one warpgroup, whose product
// is keys times heads. Each warp streams its 16 keys of every tile through a ring of its own, and the other
// blocks on the multiprocessor cover its waits.
#include <algorithm>

#include "core/error.h"
#include "device/launch.cuh"
#include "device/token_table.cuh"
#include "device/warpgroup.cuh"
#include "indexer/kernels.h"

namespace decodeops::indexer {
namespace {

constexpr int kWarps = 4, kWarpKeys = kPageSizeStep, kTileKeys = kWarps * kWarpKeys;
constexpr int kStages = 4, kMostBlocks = 4;  // On a multiprocessor
constexpr int kStartTiles = 3;               // A block could score so many while it waits for a token's first
constexpr int kHeadTiles = kMaxIndexerHeads / 8;

template <int kTokens>
struct alignas(16) Shared {
  char q[kTokens][kMaxIndexerHeads][kCodeGroup];
  char keys[kWarps][kStages][kWarpKeys][kCodeGroup];
  float scales[kWarps][kStages][kWarpKeys];
  float weights[kTokens][kMaxIndexerHeads];
};

struct LogitsCall : LogitsParams {
  Divisor page_size, request_groups, blocks;
  int groups = 0;
  bool is_read_once = false;  // Then the keys make way in L2 for the logits
};

using Scores = float[kHeadTiles][4];

// Without the FP8 tensor cores. Both operands are widened alike, so their columns still meet.
__device__ void multiply_widened(Scores& scores, const uint32_t (&keys)[kStepsPerSlab][4], SharedAddress q) {
  const auto low = fp8_to_halves<e4m3, 0, 1>, high = fp8_to_halves<e4m3, 2, 3>;
  memset(scores, 0, sizeof(Scores));
#pragma unroll
  for (int step = 0; step < kStepsPerSlab; ++step) {
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; tile += 2) {
      uint32_t heads[4];
      load_matrices(heads, Slab::skip_chunks(q + Slab::operand_offset(), 2 * step) + tile * 8 * kCodeGroup);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t upper = keys[step][i / 2 * 2], lower = keys[step][i / 2 * 2 + 1];
        mma<half>(scores[tile + i % 2], {low(upper), low(lower), high(upper), high(lower)}, low(heads[i]),
                  high(heads[i]));
      }
    }
  }
}

// The lengths of a group's tokens. A bad one is negative.
template <int kTokens>
struct Lengths {
  int of[kTokens];

  __device__ int logits(const LogitsCall& call, int t) const { return of[t] < 0 ? call.columns : of[t]; }
  __device__ int keys() const { return max(of[0], of[kTokens - 1]); }
  __device__ int tiles(const LogitsCall& call) const {
    return ceil_div<uint32_t>(max(logits(call, 0), logits(call, kTokens - 1)), kTileKeys);
  }
};

// A key's sum over the heads. Even lanes get that of key quad_id() of their warp's, and odd ones the eighth
// after it.
__device__ inline float sum_heads(const Scores& scores, const float2 (&weights)[kHeadTiles]) {
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < 4 * kHeadTiles; ++i)
    sums[i % 4] =
        fmaf(max_or_nan(scores[i / 4][i % 4], 0), i % 2 ? weights[i / 4].y : weights[i / 4].x, sums[i % 4]);
  const float upper = sums[0] + sums[1], lower = sums[2] + sums[3];
  const bool is_odd = lane_id() % 2;
  return sum_lanes<2, 4>((is_odd ? lower : upper) + __shfl_xor_sync(kAllLanes, is_odd ? upper : lower, 1));
}

// Some tiles of one group.
template <int kTokens>
class Segment {
 public:
  __device__ Segment(const LogitsCall& call, int group, Lengths<kTokens> lengths, int first_tile,
                     int end_tile)
      : call_(call),
        group_(group),
        lengths_(lengths),
        first_key_(first_tile * kTileKeys + warp_ * kWarpKeys),
        tiles_(end_tile - first_tile) {}

  __device__ void run() {
    fetch_pages(0);
#pragma unroll
    for (int t = 0; t < kTokens; ++t) load_queries(t);
    commit_copies();
#pragma unroll 1
    for (int tile = 0; tile < kStages; ++tile) load_keys(tile);
    const int own_key = quad_id() + lane_id() % 2 * 8;
    float* logit = &element_at(call_.logits, group_ * kTokens, first_key_ + own_key);
    int keys_left[kTokens];
#pragma unroll
    for (int t = 0; t < kTokens; ++t)
      keys_left[t] = quad_lane() < 2 ? lengths_.logits(call_, t) - (first_key_ + own_key) : 0;
    wait_for_copies<kStages>();
    fence_async_proxy();
    __syncthreads();
    float2 weights[kTokens][kHeadTiles];
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
#pragma unroll
      for (int i = 0; i < kHeadTiles; ++i)
        weights[t][i] = at<float2>(shared_.weights[t] + 8 * i + 2 * quad_lane());
    }

#pragma unroll 1
    for (int tile = 0; tile < tiles_; ++tile, logit += kTileKeys * call_.logits.stride[1]) {
      wait_for_copies<kStages - 1>();
      __syncwarp();
      uint32_t keys[kStepsPerSlab][4];
#pragma unroll
      for (int step = 0; step < kStepsPerSlab; ++step)
        load_matrices(keys[step], Slab::skip_chunks(operand_, 2 * step) + stage(tile));
      const float scale = scales(tile)[own_key];
      __syncwarp();

#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        Scores scores;
        if (has_wgmma()) issue_product<e4m3>(scores, keys, shared_address(shared_.q[t]), 0);
        if (t == 0) load_keys(tile + kStages);
        has_wgmma() ? finish_product(scores) : multiply_widened(scores, keys, shared_address(shared_.q[t]));
        const float sum = sum_heads(scores, weights[t]);
        if (tile * kTileKeys < keys_left[t])
          logit[t * call_.logits.stride[0]] = kTokens > 1 && lengths_.of[t] < 0 ? NAN : sum * scale;
      }
    }
    __syncthreads();  // Before the next queries
  }

 private:
  // Where a warp's keys of a tile lie, and their scales from there. That is 0 if there are none.
  struct Source {
    const char* keys;
    uint32_t scales;
  };

  __device__ static uint32_t stage(uint32_t tile) { return tile % kStages * kWarpKeys * kCodeGroup; }
  __device__ float* scales(uint32_t tile) const { return shared_.scales[warp_][tile % kStages]; }

  __device__ void load_queries(int t) const {
    constexpr int kHeadsAcross = kWarps * 4;
    const uint32_t token = group_ * kTokens + t, first = threadIdx.x / 8;
    const char* from = typed_row_at<DType::e4m3>(call_.q, token, first) + lane_id() % 8 * 16;
    const SharedAddress to = shared_address(shared_.q[t]) + Slab::offset(first, lane_id() % 8);
#pragma unroll
    for (int head = 0; head < kMaxIndexerHeads;
         head += kHeadsAcross, from += kHeadsAcross * call_.q.stride[1])
      copy_async<16>(to + head * kCodeGroup, from, int(first) + head < call_.heads);
    if (threadIdx.x < kMaxIndexerHeads) {
      copy_async<4>(shared_address(shared_.weights[t] + threadIdx.x),
                    &element_at(call_.weights, token, threadIdx.x), int(threadIdx.x) < call_.heads);
    }
  }

  // A lane for each of the next 32 tiles.
  __device__ void fetch_pages(int tile) {
    const int key = first_key_ + (tile + lane_id()) * kTileKeys;
    page_ = {-1};
    if (tile + lane_id() < tiles_ && key < lengths_.keys()) page_.fetch(pages_, call_.page_size.divide(key));
  }

  __device__ void find_sources(int tile) {
    const uint32_t page = page_.get(), key = first_key_ + (tile + lane_id()) * kTileKeys;
    const uint32_t slot = key - call_.page_size.divide(key) * call_.page_size.value;
    source_ = {
        &element_at(call_.cache, page) + slot * kCodeGroup,
        page < uint32_t(call_.page_count) ? (call_.page_size.value - slot) * kCodeGroup + 4 * slot : 0};
  }

  // A page has all 16 keys, so those past the length are loaded too. It commits a group even after the last
  // tile, so that a wait is always for the same number.
  __device__ void load_keys(uint32_t tile) {
    if (int(tile) < tiles_) {
      if (tile % kWarpSize == 0) find_sources(tile), fetch_pages(tile + kWarpSize);
      const auto* from = reinterpret_cast<const char*>(
                             from_lane(reinterpret_cast<uint64_t>(source_.keys), tile % kWarpSize)) +
                         16 * lane_id();
      const uint32_t scales_at = from_lane(source_.scales, tile % kWarpSize);
      // The shuffle hides from ptxas what the lanes have in common: see stream_async().
      const SharedAddress to = from_lane(target_ + stage(tile), lane_id());
#pragma unroll
      for (int row = 0; row < kWarpKeys; row += 4)
        copy_async_under(policy_, Slab::skip_rows(to, row), from + row * kCodeGroup, scales_at != 0);
      if (lane_id() < kWarpKeys / 4) {
        float* const own = scales(tile) + 4 * lane_id();
        scales_at != 0 ? copy_async<16>(shared_address(own), from + scales_at)
                       : void(at<float4>(own) = {NAN, NAN, NAN, NAN});
      }
    }
    commit_copies();
  }

  const LogitsCall& call_;
  Shared<kTokens>& shared_ = at<Shared<kTokens>>(dynamic_shared());
  const int warp_ = warp_id(), group_;
  const Lengths<kTokens> lengths_;
  const int first_key_, tiles_;
  const Indices pages_ =
      skip_indices(call_.table.pages.indices, call_.request_groups.divide(group_) * call_.table.pages.stride);
  const SharedAddress ring_ = shared_address(shared_.keys[warp_]);
  const uint32_t target_ = pinned(ring_ + Slab::offset(lane_id() / 8, lane_id() % 8));
  const uint32_t operand_ = pinned(ring_ + Slab::operand_offset());
  const uint64_t policy_ = eviction_policy(call_.is_read_once);
  PendingIndex page_;
  Source source_ = {};
};

// Of the lane's group, in 32 from the first. Plain loads, since a second look should find them in L1.
template <int kTokens>
__device__ inline Lengths<kTokens> own_lengths(const LogitsCall& call, int first) {
  const Indices& stored = call.table.lengths;
  const uint32_t group = min(first + lane_id(), call.groups - 1);
  Lengths<kTokens> lengths;
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    const int* words = static_cast<const int*>(stored.data) + ((group * kTokens + t) << stored.is_64_bit);
    const int length = checked_length(call.table, PendingIndex{words[0], stored.is_64_bit ? words[1] : 0});
    lengths.of[t] = first + lane_id() < call.groups ? length : 0;
  }
  return lengths;
}

template <int kTokens>
__global__ void __launch_bounds__(kWarps* kWarpSize, kIsHopper ? kMostBlocks : 1)
    indexer_logits_kernel(const __grid_constant__ LogitsCall call) {
  const auto cost_of = [&](int tiles) { return tiles > 0 ? tiles + kStartTiles : 0; };
  warm_parameters(call);
  wait_for_prior_kernels();
  let_next_kernel_start();

  Lengths<kTokens> lengths = own_lengths<kTokens>(call, 0);
  uint32_t own_cost = 0;
#pragma unroll 1
  for (int first = kWarpSize; first < call.groups; first += 4 * kWarpSize) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      own_cost += cost_of(own_lengths<kTokens>(call, first + i * kWarpSize).tiles(call));
  }
  const int share = call.blocks.divide(__reduce_add_sync(kAllLanes, own_cost + cost_of(lengths.tiles(call))) +
                                       gridDim.x - 1);

  // Counts tiles from the start of the block's share.
  int position = -int(blockIdx.x) * share;
#pragma unroll 1
  for (int first = 0;; lengths = own_lengths<kTokens>(call, first)) {
    const int tiles = lengths.tiles(call), before = position;
    position += __reduce_add_sync(kAllLanes, cost_of(tiles));
    if (position > 0) {
      const int start = before + inclusive_sum(cost_of(tiles)) - tiles;
      const int first_tile = max(-start, 0), end_tile = min(share - start, tiles);
#pragma unroll 1
      for (uint32_t owners = __ballot_sync(kAllLanes, first_tile < end_tile); owners != 0;) {
        const int lane = 31 - __clz(owners);
        owners ^= 1u << lane;
        Lengths<kTokens> its;
#pragma unroll
        for (int t = 0; t < kTokens; ++t) its.of[t] = from_lane(lengths.of[t], lane);
        Segment<kTokens>(call, first + lane, its, from_lane(first_tile, lane), from_lane(end_tile, lane))
            .run();
      }
    }
    if ((first += kWarpSize) >= call.groups || position >= share) return;
  }
}

template <int kTokens>
void launch_groups(const LogitsParams& params, const Gpu& gpu) {
  const TokenTable& table = params.table;
  const DeviceFacts& device = gpu.device;
  const int groups = table.tokens / kTokens;
  const int64_t most_tiles = int64_t{groups} * (ceil_div(params.columns, kTileKeys) + kStartTiles);
  if (most_tiles > INT32_MAX / 2)
    fail("decodeops: indexer_logits cannot score ", table.tokens, " rows of ", params.columns, " keys");
  // With a token a group, two blocks keep memory nearly as busy, and leave room for topk_indices to start
  // early.
  const int resident = kTokens == 1 && table.tokens <= device.multiprocessors ? 2 : kMostBlocks;
  const int blocks = std::min<int64_t>(most_tiles, resident * device.multiprocessors);
  const LogitsCall call = {
      params, Divisor(table.page_size),       Divisor(table.request_tokens / kTokens), Divisor(blocks),
      groups, table.request_tokens == kTokens};
  // With room for one block more, some multiprocessors would get it and finish late.
  const int shared_bytes = std::max<int>(sizeof(Shared<kTokens>), device.max_shared_bytes / (resident + 1));
  launch<indexer_logits_kernel<kTokens>>(gpu, {dim3(blocks), kWarps * kWarpSize, shared_bytes}, call);
}

}  // namespace

void indexer_logits(const LogitsParams& params, const Gpu& gpu) {
  params.table.request_tokens % 2 == 0 ? launch_groups<2>(params, gpu) : launch_groups<1>(params, gpu);
}

}  // namespace decodeops::indexer
