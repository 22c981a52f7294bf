// What the producer and the consumers of the many-rows mainloop share: the shape of a tile, and shared
// memory.
#pragma once

#include "attention/softmax.cuh"
#include "device/pipeline.cuh"
#include "device/warpgroup.cuh"

namespace decodeops::attention {

constexpr int kWarpgroupThreads = 4 * kWarpSize;
constexpr int kWarpgroupRows = 64, kWarpRows = 16;

// A Cache of bytes is FP8, and is widened to fp16, except that FP8 queries meet its keys as they are.
template <class OperandType, class Cache, int kSize, bool kLatent = false, bool kFp8Queries = false,
          int kTileKeys = (kSize <= 128 ? 128 : 64)>
struct TileShape {
  using Operand = OperandType;
  static constexpr int kHeadSize = kSize, kKeys = kTileKeys, kCacheBytes = sizeof(Cache);
  static constexpr bool kIsLatent = kLatent, kFp8Scores = kFp8Queries;

  // A stage holds a tile of K or of V. A latent tile is both, and ends with a slab of rotary parts.
  static constexpr int kScoreBytes = (kHeadSize + kIsLatent * kRopeSize) * (kFp8Scores ? 1 : 2);  // Of a row
  static constexpr int kScoreSlabs = ceil_div(kScoreBytes, 128);
  static constexpr int kSlabBytes = kKeys * 128, kValueBytes = kHeadSize / 64 * kSlabBytes;
  static constexpr int kStageBytes = kIsLatent ? kScoreSlabs * kSlabBytes : kValueBytes;
  static constexpr bool kWidens = kCacheBytes == 1;
  static constexpr bool kWidensAside = kIsLatent && kFp8Scores;
  static constexpr bool kWidensInPlace = kWidens && !kWidensAside;

  // Two consumers have 64 rows each, or for a latent the same rows and half of the columns each. The widest
  // heads leave registers for only one beside the widener.
  static constexpr int kMaxRows =
      kIsLatent || (kWidens && kHeadSize > 128) ? kWarpgroupRows : 2 * kWarpgroupRows;
  static constexpr int kColumns = kIsLatent ? kHeadSize / 2 : kHeadSize;
  static constexpr int kMinStages = kIsLatent ? 1 : 2, kMaxStages = kIsLatent ? 4 : 12;
};

// The launcher's choices.
struct MainloopLayout {
  int rows = 0;  // A multiple of 16. Products run on into whatever follows, for rows that nobody reads
  int consumers = 0;
  int query_stages = 0, stages = 0;

  template <class Shape>
  __host__ __device__ int query_bytes() const {
    return Shape::kScoreSlabs * rows * 128;
  }

  template <class Shape>
  int tile_bytes() const {
    return query_stages * query_bytes<Shape>() + stages * Shape::kStageBytes +
           Shape::kWidensAside * Shape::kValueBytes;
  }
};

// For a stage that the lanes have read with plain loads. Each arrives for itself, because racecheck does not
// see that one lane speaks for its warp.
template <int kMaxStages>
__device__ void release_by_lanes(Pipeline<kMaxStages>& ring, PipelineBarriers<kMaxStages>& barriers) {
  barriers.empty[ring.stage()].arrive();
  ring.advance();
}

template <class Shape>
struct MainloopShared {
  static constexpr int kStages = Shape::kMaxStages;

  RowRules rules[Shape::kMaxRows];
  float score_factors[2][Shape::kMaxRows];  // What fitting the queries to fp16 has left to do
  Softmax handed_on[kStages][Shape::kIsLatent ? kWarpgroupRows : 1];  // With a stage's weights
  PipelineBarriers<kStages> tiles;
  PipelineBarriers<2> queries;
  PipelineBarriers<1> values;  // If they are widened aside
  Barrier widened[kStages], weighed[kStages], met[2], turns[2];

  // By the three warps that are numbered from 0, each of which sets up one barrier at a time.
  __device__ void init(const MainloopLayout& layout, int warp) {
    const int consumer_warps = 4 * layout.consumers;
    const auto init_all = [](Barrier* barriers, int count, int arrivals) {
#pragma unroll 1
      for (int i = 0; i < count; ++i) barriers[i].init_unfenced(arrivals);
    };
    if (lane_id() != 0) return;
    if (warp == 0) {
      init_all(tiles.full, layout.stages, kWarpgroupThreads);
      init_all(queries.full, layout.query_stages, kWarpgroupThreads);
      init_all(values.full, Shape::kWidensAside, kWarpgroupThreads);
    } else if (warp == 1) {
      init_all(tiles.empty, layout.stages,
               (consumer_warps + 4 * Shape::kWidensAside) * (Shape::kIsLatent ? kWarpSize : 1));
      init_all(queries.empty, layout.query_stages, Shape::kIsLatent ? 4 : consumer_warps);
      init_all(values.empty, Shape::kWidensAside, consumer_warps);
    } else if (warp == 2) {
      init_all(widened, Shape::kWidensInPlace * layout.stages, kWarpgroupThreads);
      init_all(weighed, Shape::kIsLatent * layout.stages, kWarpgroupThreads);
      init_all(met, 2 * (Shape::kIsLatent || Shape::kWidens), kWarpgroupThreads);
      init_all(turns, 2 * (!Shape::kIsLatent && layout.consumers > 1), 4);
    }
  }
};

// All that the mainloop uses of its block. `tiles` lies on a 1024-byte boundary, and has the layout's
// tile_bytes().
template <class Shape>
struct MainloopContext {
  const MainloopLayout& layout;
  MainloopShared<Shape>& shared;
  SharedAddress tiles;
  DType cache_dtype;

  __device__ SharedAddress queries(int stage) const { return tiles + stage * layout.query_bytes<Shape>(); }
  __device__ SharedAddress stage(int stage) const {
    return queries(layout.query_stages) + stage * Shape::kStageBytes;
  }
  __device__ SharedAddress values_aside() const { return stage(layout.stages); }
};

}  // namespace decodeops::attention
