// What the many-rows mainloop's producer and consumers share: the shape of a tile, and shared memory.
#pragma once

#include <algorithm>

#include "attention/few_rows/products.cuh"
#include "device/pipeline.cuh"
#include "device/warpgroup.cuh"

namespace decodeops::attention {

constexpr int kWarpgroupThreads = 4 * kWarpSize;
constexpr int kWarpgroupRows = 64, kWarpRows = 16;

// A block has up to kRows query rows. For 64 or fewer, the products are those of transposed.cuh. FP8 is
// widened to fp16, except that FP8 queries meet the keys as they are.
template <class CacheType, int kSize, int kTileKeys, bool kFp8Queries = false, int kRows = 128,
          bool kLatent = false, bool kSparse = false>
struct TileShape {
  using Cache = CacheType;
  static constexpr int kHeadSize = kSize, kKeys = kTileKeys, kCacheBytes = sizeof(Cache);
  using Operand = std::conditional_t<kCacheBytes == 1, half, Cache>;
  using Fp8Operands = Products<Cache, 128, 1>;  // Widens a warp's operands from a slab
  using ScoreOperand = std::conditional_t<kFp8Queries, e4m3, Operand>;
  static constexpr bool kIsTransposed = kRows <= 64, kIsLatent = kLatent, kFp8Scores = kFp8Queries;
  static constexpr bool kIsSparse = kSparse;  // Any key of a tile may be absent
  static constexpr bool kWidensKeys = kCacheBytes == 1 && !kFp8Scores;
  static constexpr bool kHasWidener = kCacheBytes == 1 && !kIsTransposed;

  // A stage holds a tile of K or of V. For the transposed products it holds V and then K, where a latent is
  // its own V and has its rotary part for K.
  static constexpr int kKeySize = kIsLatent ? kRopeSize : kHeadSize, kSlabBytes = kKeys * 128;
  static constexpr int kValueBytes = kHeadSize * (kHasWidener ? 2 : kCacheBytes) / 128 * kSlabBytes;
  static constexpr int kStageBytes =
      kValueBytes + kIsTransposed * ceil_div(kKeySize * kCacheBytes, 128) * kSlabBytes;
  static constexpr int kMinStages = kIsTransposed ? 1 : 2;
  static constexpr int kMaxStages = !kIsTransposed ? 12 : kIsLatent && kValueBytes > 32768 ? 2 : 4;

  // The tensor cores truncate what they add up, and the FP8 ones to few bits. So a long score is the sum of
  // several spans of a query's slabs.
  static constexpr int kScoreBytes = (kHeadSize + kIsLatent * kRopeSize) * sizeof(ScoreOperand);
  static constexpr int kScoreSlabs = ceil_div(kScoreBytes, 128);
  static constexpr int kSpanSlabs = kFp8Scores ? 1 : kScoreSlabs == 9 ? 3 : kScoreSlabs;
  static constexpr int kSpans = kScoreSlabs / kSpanSlabs;
  // Two 16-bit latent tiles fill shared memory, so scoring starts on a span as soon as that has landed.
  static constexpr bool kLandsBySpans = kCacheBytes == 2 && kSpans == 3;

  // The widest heads leave registers for only one consumer beside the widener.
  static constexpr int kMaxRows = kHasWidener && kHeadSize > 128 ? kWarpgroupRows : kRows;
  static constexpr int kPvConsumers = kIsLatent ? 2 : kIsTransposed;
};

// The launcher's choices.
struct MainloopLayout {
  int rows = 0;  // A multiple of 16. Products run on into whatever follows, for rows that nobody reads
  int consumers = 0;
  int query_stages = 0, stages = 0;

  template <class Shape>
  __host__ __device__ int query_bytes() const {
    return Shape::kScoreSlabs * (Shape::kIsTransposed ? Shape::kMaxRows : rows) * 128;
  }

  template <class Shape>
  int tile_bytes() const {
    return query_stages * query_bytes<Shape>() + stages * Shape::kStageBytes;
  }
};

// Lanes that differ in `bit` trade: the lower one ends with both `low`s, and the other with both `high`s.
template <class T>
__device__ void swap_with_lane(T& low, T& high, int bit) {
  const bool is_upper = lane_id() & bit;
  const T other = __shfl_xor_sync(kAllLanes, is_upper ? low : high, bit);
  low = is_upper ? other : low, high = is_upper ? high : other;
}

// Where a row's accumulators go, if anywhere, and the factor on them.
struct alignas(16) Target {
  char* row;
  float factor;
};

// Writes a lane's i-th row of a product that is not transposed, from column `start` up to `columns`.
template <class T, int kParts, int kN8>
__device__ void store_row(const float (&out)[kParts][kN8][4], int i, Target target, int columns,
                          int start = 0) {
  const auto pair = [&](int n) {
    const float* values = &out[n / kN8][n % kN8][2 * i];
    return float2{__fmul_rn(values[0], target.factor), __fmul_rn(values[1], target.factor)};
  };
  // Neighbouring lanes swap pairs, so that each has four neighbouring columns.
  const int first = start + lane_id() % 2 * 8 + quad_lane() / 2 * 4, left = target.row ? columns - first : 0;
  T* const to = reinterpret_cast<T*>(target.row) + first;
#pragma unroll
  for (int n = 0; n < kParts * kN8; n += 2) {
    float2 low = pair(n), high = pair(n + 1);
    if constexpr (sizeof(T) == 4) {
      swap_with_lane(low.x, high.x, 1), swap_with_lane(low.y, high.y, 1);
      if (8 * n < left) at<float4>(to + 8 * n) = {low.x, low.y, high.x, high.y};
    } else {
      uint2 pairs = {pack<T>(low.x, low.y), pack<T>(high.x, high.y)};
      swap_with_lane(pairs.x, pairs.y, 1);
      if (8 * n < left) at<uint2>(to + 8 * n) = pairs;
    }
  }
}

template <class Shape>
struct MainloopShared {
  static constexpr int kStages = Shape::kMaxStages, kRows = Shape::kIsTransposed ? Shape::kMaxRows : 1;

  RowRules rules[Shape::kMaxRows];
  float score_factors[Shape::kMaxRows];  // What fitting the queries to fp16 has left to do
  PipelineBarriers<kStages> tiles;
  PipelineBarriers<2> queries;
  Barrier prepared[kStages];  // A stage has been widened, or has its weights
  Barrier turns[3];

  // Only for the transposed products.
  PipelineBarriers<1> results;
  Barrier span_landed[kStages][2];
  Target targets[kRows];
  float4 by_warp[kRows];
  alignas(8) float references[kRows], factors[kStages][kRows];
  alignas(4) bool raises[kStages][4];  // Whether each warp has asked for new references
  uint32_t is_present[Shape::kIsSparse ? kStages : 1][Shape::kIsSparse ? Shape::kKeys : 1];

  // By the four warps that are numbered from 0, each of which sets up one barrier at a time.
  __device__ void init(const MainloopLayout& layout, int warp) {
    constexpr int kPvThreads = Shape::kPvConsumers * kWarpgroupThreads;
    const int query_warps = 4 * (layout.consumers - Shape::kPvConsumers);
    if (lane_id() != 0) return;
#pragma unroll 1
    for (int stage = warp; stage < layout.stages; stage += 4) {
      tiles.init_stage(stage, kWarpgroupThreads, Shape::kIsTransposed ? kPvThreads : query_warps);
      if (Shape::kIsTransposed || Shape::kHasWidener) prepared[stage].init_unfenced(kWarpgroupThreads);
      for (int i = 0; i < 2 * Shape::kLandsBySpans; ++i)
        span_landed[stage][i].init_unfenced(kWarpgroupThreads);
    }
    if (warp < 2) queries.init_stage(warp, kWarpgroupThreads, query_warps);
    if (warp > 0 && !Shape::kIsTransposed) turns[warp - 1].init_unfenced(4);
    if (warp == 3 && Shape::kIsTransposed) results.init_stage(0, kWarpgroupThreads, kPvThreads);
  }
};

// All that the mainloop uses of its block, beside named barriers 1 to 3. `tiles` lies on a 1024-byte
// boundary, and has the layout's tile_bytes().
template <class Shape>
struct MainloopContext {
  const MainloopLayout& layout;
  MainloopShared<Shape>& shared;
  SharedAddress tiles;

  __device__ SharedAddress queries(int stage) const { return tiles + stage * layout.query_bytes<Shape>(); }
  __device__ SharedAddress stage(int stage) const {
    return queries(layout.query_stages) + stage * Shape::kStageBytes;
  }
};

// What the warpgroups that compute scores have in common. Each warp looks after the rules of 16 rows.
template <class Shape>
class QueryUser {
 public:
  // `warp` counts the warps of all such warpgroups.
  __device__ QueryUser(const MainloopContext<Shape>& context, int warp) : context_(context), warp_(warp) {}

  __device__ int own_row() const { return (warp_ * kWarpRows + threadIdx.x % kWarpRows) % Shape::kMaxRows; }
  __device__ bool owns_row() const { return lane_id() < kWarpRows && warp_ < Shape::kMaxRows / kWarpRows; }

  // Readies 16-bit queries for FP8 keys, up to the block's row `rows`. Returns the factor on own_row()'s
  // scores.
  __device__ float fit_queries(int rows, bool is_bf16) {
    if (!is_bf16 && !Shape::kIsTransposed) return 1;
    queries_.wait_until_full();
    const int slab_bytes = context_.layout.template query_bytes<Shape>() / Shape::kScoreSlabs;
    const int first = warp_ / 4 * kWarpgroupRows;
#pragma unroll 1
    for (int four = first + warp_ % 4 * 4; four < min(rows, first + kWarpgroupRows); four += kWarpRows) {
      const int row = four + lane_id() / 8;
      const SharedAddress chunk = context_.queries(queries_.stage()) + Slab::offset(row, lane_id() % 8);
      uint4 pairs[Shape::kScoreSlabs];
#pragma unroll
      for (int i = 0; i < Shape::kScoreSlabs; ++i) pairs[i] = load_shared(chunk + i * slab_bytes);
      const float factor = is_bf16 ? fit_to_fp16<8>(pairs) : 1;
      __syncwarp();
#pragma unroll
      for (int i = 0; i < Shape::kScoreSlabs; ++i) {
        const uint4 q = pairs[i];
        const SharedAddress to = (chunk ^ lane_id() % 2 * 24) + i * slab_bytes;  // As Products::store_query
        if (Shape::kIsTransposed)
          store_shared<uint2>(to, {q.x, q.z}), store_shared<uint2>(to ^ 16, {q.y, q.w});
        if (!Shape::kIsTransposed) store_shared(chunk + i * slab_bytes, q);
      }
      if (lane_id() % 8 == 0) shared_.score_factors[row] = factor;
    }
    fence_async_proxy();
    meet();
    const float factor = own_row() < rows ? shared_.score_factors[own_row()] : 0;
    if (!Shape::kIsTransposed) meet();  // Before a quick warp writes the next factors
    return factor;
  }

 protected:
  __device__ void meet() const { sync_group(Shape::kIsTransposed ? 1 : 1 + warp_ / 4, kWarpgroupThreads); }

  const MainloopContext<Shape> context_;
  MainloopShared<Shape>& shared_ = context_.shared;
  Pipeline<2> queries_ = {shared_.queries, context_.layout.query_stages};
  const int warp_;
};

}  // namespace decodeops::attention
