// indexer_logits: scores every key of a paged FP8 cache for each query token.
//
// The tokens' tiles of 64 keys are laid end to end, and each block takes an equal share. A block is one
// warpgroup, whose product is keys times heads. Each warp streams its 16 keys of every tile through a ring of
// its own, and the other blocks on the multiprocessor cover its waits.
#include <algorithm>

#include "device/launch.cuh"
#include "device/token_table.cuh"
#include "device/warpgroup.cuh"
#include "indexer/kernels.h"

namespace decodeops::indexer {
namespace {

constexpr int kWarps = 4, kWarpKeys = kPageSizeStep, kTileKeys = kWarps * kWarpKeys;
constexpr int kStages = 4, kBlocksPerMultiprocessor = 4;
constexpr int kHeadTiles = kMaxIndexerHeads / 8;

struct Shared {
  char q[kMaxIndexerHeads][kCodeGroup];
  char keys[kWarps][kStages][kWarpKeys][kCodeGroup];
  float scales[kWarps][kStages][kWarpKeys];
};

struct LogitsCall : LogitsParams {
  Divisor page_size;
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

// Some tiles of one token. A lane's scores are those of keys quad_id() and quad_id() + 8 of its warp's.
class Segment {
 public:
  __device__ Segment(const LogitsCall& call, int token, int length, int first_tile, int end_tile)
      : call_(call), token_(token), length_(length), first_tile_(first_tile), end_tile_(end_tile) {}

  __device__ void run() {
    load_queries();
    float weights[kHeadTiles][2];
#pragma unroll
    for (int i = 0; i < 2 * kHeadTiles; ++i) {
      const int head = i / 2 * 8 + 2 * quad_lane() + i % 2;
      weights[i / 2][i % 2] = head < call_.heads ? element_at(call_.weights, token_, head) : 0;
    }
#pragma unroll 1
    for (int tile = first_tile_; tile < first_tile_ + kStages; ++tile) load_keys(tile);
    wait_for_copies<kStages>();
    fence_async_proxy();
    __syncthreads();

#pragma unroll 1
    for (int tile = first_tile_; tile < end_tile_; ++tile) {
      wait_for_copies<kStages - 1>();
      __syncwarp();
      uint32_t keys[kStepsPerSlab][4];
#pragma unroll
      for (int step = 0; step < kStepsPerSlab; ++step)
        load_matrices(keys[step], Slab::skip_chunks(stage(tile) + Slab::operand_offset(), 2 * step));
      const int own_key = quad_id() + lane_id() % 2 * 8;
      const float scale = scales(tile)[own_key];
      __syncwarp();
      load_keys(tile + kStages);

      Scores scores;
      if (has_wgmma()) {
        issue_product<e4m3>(scores, keys, shared_address(shared_.q), 0);
        finish_product(scores);
      } else {
        multiply_widened(scores, keys, shared_address(shared_.q));
      }
      float sums[4] = {};
#pragma unroll
      for (int i = 0; i < 4 * kHeadTiles; ++i)
        sums[i % 4] = fmaf(max_or_nan(scores[i / 4][i % 4], 0), weights[i / 4][i % 2], sums[i % 4]);
      const float upper = sum_lanes<1, 4>(sums[0] + sums[1]), lower = sum_lanes<1, 4>(sums[2] + sums[3]);
      const int key = first_key(tile) + own_key;
      if (quad_lane() < 2 && key < (length_ < 0 ? call_.columns : length_))
        element_at(call_.logits, token_, key) = (lane_id() % 2 ? lower : upper) * scale;
    }
    __syncthreads();  // Before the next queries
  }

 private:
  __device__ int first_key(int tile) const { return tile * kTileKeys + warp_ * kWarpKeys; }
  __device__ SharedAddress stage(uint32_t tile) const {
    return shared_address(shared_.keys[warp_][tile % kStages]);
  }
  __device__ float* scales(uint32_t tile) const { return shared_.scales[warp_][tile % kStages]; }

  __device__ void load_queries() const {
#pragma unroll
    for (int head = threadIdx.x / 8; head < kMaxIndexerHeads; head += kWarps * 4) {
      copy_async<16>(shared_address(shared_.q) + Slab::offset(head, lane_id() % 8),
                     typed_row_at<DType::e4m3>(call_.q, token_, head) + lane_id() % 8 * 16,
                     head < call_.heads);
    }
    commit_copies();
  }

  // It commits a group even after the last tile, so that a wait is always for the same number.
  __device__ void load_keys(int tile) {
    const int turn = uint32_t(tile - first_tile_) % kWarpSize;
    if (turn == 0) {  // The lanes look up the pages of the next 32 tiles
      const int key = first_key(tile + lane_id());
      const bool is_used = tile + lane_id() < end_tile_ && key < length_;
      page_ = is_used ? load_index(pages_of(call_.table, token_), call_.page_size.divide(key)) : -1;
    }
    const int page = from_lane(page_, turn), key = first_key(tile);
    if (uint32_t(page) < uint32_t(call_.page_count)) {
      const int64_t offset = key - call_.page_size.divide(key) * call_.page_size.value;
      const char* start = &element_at(call_.cache, page);
      const SharedAddress to = stage(tile) + target_;
#pragma unroll
      for (int row = 0; row < kWarpKeys; row += 4) {
        copy_async<16>(Slab::skip_rows(to, row), start + (offset + row) * kCodeGroup + lane_id() * 16,
                       key + row + lane_id() / 8 < length_);
      }
      const char* page_scales = start + int64_t{call_.page_size.value} * kCodeGroup;
      if (lane_id() < kWarpKeys)
        copy_async<4>(shared_address(scales(tile) + lane_id()), page_scales + 4 * (offset + lane_id()),
                      key + lane_id() < length_);
    } else if (lane_id() < kWarpKeys) {
      scales(tile)[lane_id()] = NAN;
    }
    commit_copies();
  }

  const LogitsCall& call_;
  Shared& shared_ = at<Shared>(dynamic_shared());
  const int token_, length_, first_tile_, end_tile_, warp_ = warp_id();
  const uint32_t target_ = pinned(Slab::offset(lane_id() / 8, lane_id() % 8));
  int page_ = -1;
};

__global__ void __launch_bounds__(kWarps* kWarpSize, kBlocksPerMultiprocessor)
    indexer_logits_kernel(const __grid_constant__ LogitsCall call) {
  const auto own_length = [&](int first) {
    return first + lane_id() < call.table.tokens ? length_of(call.table, first + lane_id()) : 0;
  };
  const auto tiles_of = [&](int length) { return ceil_div(length < 0 ? call.columns : length, kTileKeys); };
  warm_parameters(call);
  wait_for_prior_kernels();
  let_next_kernel_start();

  uint32_t own_tiles = 0;
#pragma unroll 4
  for (int first = 0; first < call.table.tokens; first += kWarpSize) own_tiles += tiles_of(own_length(first));
  const int64_t total = sum_lanes<1, kWarpSize, long long>(own_tiles);
  const int share = static_cast<int>(ceil_div<int64_t>(total, gridDim.x));

  // Counts tiles from the start of the block's share.
  int64_t position = -int64_t{blockIdx.x} * share;
#pragma unroll 1
  for (int first = 0; first < call.table.tokens && position < share; first += kWarpSize) {
    const int length = own_length(first), tiles = tiles_of(length), through = inclusive_sum(tiles);
    const int64_t start = position + through - tiles;
    const auto own_tile = [&](int64_t tile) { return tile < 0 ? 0 : tile > tiles ? tiles : int(tile); };
    const int first_tile = own_tile(-start), end_tile = own_tile(share - start);
    position += from_lane(through, kWarpSize - 1);
#pragma unroll 1
    for (uint32_t owners = __ballot_sync(kAllLanes, first_tile < end_tile); owners != 0;
         owners &= owners - 1) {
      const int lane = __popc(~owners & (owners - 1));
      Segment(call, first + lane, from_lane(length, lane), from_lane(first_tile, lane),
              from_lane(end_tile, lane))
          .run();
    }
  }
}

}  // namespace

void indexer_logits(const LogitsParams& params, const Gpu& gpu) {
  const LogitsCall call = {params, Divisor(params.table.page_size)};
  const int64_t most_tiles = int64_t{params.table.tokens} * ceil_div(params.columns, kTileKeys);
  const int blocks = std::min<int64_t>(most_tiles, kBlocksPerMultiprocessor * gpu.device.multiprocessors);
  // With room for one block more, some multiprocessors would get it and finish late.
  const int shared_bytes =
      std::max<int>(sizeof(Shared), gpu.device.max_shared_bytes / (kBlocksPerMultiprocessor + 1));
  launch<indexer_logits_kernel>(gpu, {dim3(blocks), kWarps * kWarpSize, shared_bytes}, call);
}

}  // namespace decodeops::indexer
