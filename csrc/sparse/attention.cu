// sparse_attention. Four warps take one head of one group of queries through its tiles of keys, and gather
// the next tile while they work on this one. Groups share no lists, so a tile serves only 64 queries, and
// its trip from L2 costs as much as its products. Three blocks to a multiprocessor let the two overlap.
#include "device/launch.cuh"
#include "device/warpgroup.cuh"
#include "sparse/softmax.cuh"

namespace decodeops::sparse {
namespace {

template <int kHeadSize>
struct Shared {
  // Three blocks of the larger head size have no room for the queries, which pass through the last tile to
  // registers. The smaller reloads them for each product, and must: ptxas 12.8 to 13.0 overwrites a kept
  // operand of four steps with the weights, which have four steps too.
  static constexpr bool kHoldsQueries = kHeadSize == 64;
  static constexpr int kTiles = 4 + kHoldsQueries;

  char tiles[kTiles][Tile<kHeadSize>::kBytes];  // Two stages come first, each a tile of k and one of v
  int tokens[4][kBlockKeys];  // Written a barrier before their tile is gathered, so two would be too few

  __device__ SharedAddress stage(unsigned tile) const { return shared_address(tiles[tile % 2 * 2]); }
  __device__ SharedAddress queries() const { return shared_address(tiles[kTiles - 1]); }
  __device__ int* keys(unsigned tile) { return tokens[tile % 4]; }
};

template <class T, int kHeadSize>
__global__ void __launch_bounds__(kThreads, kIsHopper ? 3 : 2)
    attention_kernel(const __grid_constant__ AttentionParams params) {
  using Tiles = Tile<kHeadSize>;
  wait_for_prior_kernels();
  let_next_kernel_start();

  // Late groups have the most keys, so they go first.
  const int group = params.groups - 1 - blockIdx.x, head = blockIdx.y, request = blockIdx.z, warp = warp_id();
  const TokenRange queries = query_range(params, request), keys = key_range(params, request);
  const int first_query = group * kGroupQueries;
  if (first_query >= queries.length) return;
  const int first_position = keys.length - queries.length + first_query;
  const int key_limit = params.causal ? min(keys.length, first_position + kGroupQueries) : keys.length;

  auto& shared = at<Shared<kHeadSize>>(dynamic_shared());
  const int kv_head = head / (params.q_heads / params.kv_heads);
  const typename Tiles::Source q[] = {{params.q, request, queries.begin, head}};
  const typename Tiles::Source kv[] = {{params.k, request, keys.begin, kv_head},
                                       {params.v, request, keys.begin, kv_head}};

  const auto query_in_row = [&](int row) {
    return first_query + row < queries.length ? first_query + row : kNoToken;
  };
  Tiles::gather(shared.queries(), q, query_in_row, params.head_size);
  KeyTiles tiles(params, request, head, group, keys, key_limit);

  // Waits for the tile before this one, which shows that all warps have left this one's stage, and refills
  // it.
  const auto prefetch = [&](int tile) {
    const int key = tiles.key(tile);
    if (threadIdx.x < kBlockKeys) shared.keys(tile)[KeyTiles::row()] = key;
    commit_copies();
    wait_for_copies<0>();
    fence_async_proxy();
    __syncthreads();
    tiles.fetch(tile + 1);
    const auto key_in_row = [&](int row) { return shared.keys(tile)[row]; };
    if (tile < tiles.count()) Tiles::gather(shared.stage(tile), kv, key_in_row, params.head_size);
  };
  prefetch(0);
  uint32_t query_operand[kHeadSize / 16][4];
  if (!shared.kHoldsQueries) Tiles::load_operand(query_operand, shared.queries(), warp);

  const float slope = PendingFloat(params.alibi_slopes, head, request * params.alibi_request_stride)
                          .get(params.alibi_slopes, 0);
  const LogitRules rules = {params.sm_scale * kLog2E, params.soft_cap * kLog2E, slope * kLog2E,
                            first_position + warp * kWarpRows + quad_id(), params.causal};
  Softmax<T, kHeadSize> softmax;
  for (int tile = 0; tile < tiles.count(); ++tile) {
    prefetch(tile + 1);
    if (shared.kHoldsQueries) Tiles::load_operand(query_operand, shared.queries(), warp);
    Scores scores;
    issue_product<T>(scores, query_operand, shared.stage(tile), 0);
    finish_product(scores);

    rules.apply(scores, shared.keys(tile));
    uint32_t weights[kKeyBands / 2][4];
    softmax.weigh(scores, weights);
    issue_transposed_product<T>(softmax.out, weights, shared.stage(tile) + Tiles::kBytes);
    finish_product(softmax.out);
  }

  const int warp_query = first_query + warp * kWarpRows;
  softmax.store(params, request, queries.begin + warp_query, head, queries.length - warp_query);
}

// Runs first, for the tokens that no request will write. While all ranges in q_indptr are valid those lie
// before the first or after the last, and are empty. Otherwise they may lie anywhere, and are NaN.
__global__ void __launch_bounds__(kThreads) unowned_kernel(const __grid_constant__ AttentionParams params) {
  wait_for_prior_kernels();
  let_next_kernel_start();
  bool is_broken = false;
  for (int request = lane_id(); request < params.requests; request += kWarpSize) {
    is_broken |= !query_range(params, request).is_valid;
  }
  is_broken = __any_sync(kAllLanes, is_broken);
  const bool skips_owned = !is_broken && params.requests > 0;
  const int first_owned = skips_owned ? load_index(params.q_indptr, 0) : 0;
  const int owned = skips_owned ? load_index(params.q_indptr, params.requests) - first_owned : 0;

  const float value = is_broken ? NAN : 0;
  const uint32_t pair = pack(value, value, params.out.dtype);
  for (int i = blockIdx.x; i < params.q_tokens - owned; i += gridDim.x) {
    const int token = i < first_owned ? i : i + owned;
    for (int head = threadIdx.x / kWarpSize; head < params.q_heads; head += kWarps) {
      auto* chunks = reinterpret_cast<uint4*>(row_at(params.out, 0, token, head));
      if (8 * lane_id() < params.head_size) chunks[lane_id()] = {pair, pair, pair, pair};
      if (params.lse.data && lane_id() == 0) element_at(params.lse, 0, token, head) = value - INFINITY;
    }
  }
}

template <class T, int kHeadSize>
void launch_attention(const AttentionParams& params, const Gpu& gpu) {
  const dim3 grid(params.groups, params.q_heads, params.requests);
  launch<attention_kernel<T, kHeadSize>>(gpu, {grid, kThreads, sizeof(Shared<kHeadSize>)}, params);
}

template <class T>
void launch_attention(const AttentionParams& params, const Gpu& gpu) {
  if (params.head_size <= 64) return launch_attention<T, 64>(params, gpu);
  launch_attention<T, kMaxHeadSize>(params, gpu);
}

}  // namespace

void sparse_attention(const AttentionParams& params, const Gpu& gpu) {
  if (params.q_indptr.data) launch<unowned_kernel>(gpu, {dim3(gpu.device.multiprocessors), kThreads}, params);
  if (params.requests == 0 || params.groups == 0) return;
  if (params.q.dtype == DType::f16) return launch_attention<half>(params, gpu);
  launch_attention<bfloat16>(params, gpu);
}

}  // namespace decodeops::sparse
