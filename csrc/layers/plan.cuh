// How the persistent kernel shares out a layer, and lays out its shared memory and its exchanges.
#pragma once

#include "attention/request.cuh"
#include "gemv/few_rows/slab.cuh"
#include "gemv/launchers.cuh"
#include "layers/kernels.h"

namespace decodeops::layers {

constexpr int kMostTokens = 8;   // The columns of one MMA
constexpr int kMostLayers = 48;  // In a launch, whose parameters hold their addresses
constexpr int kMostRowBytes = 1 << 23;
constexpr int kMostExperts = 256, kMostHeadSize = 128;

// Two teams of math warps take turns at the stages, and each has a producer warp. Two epilogue warps take
// turns at the tiles.
constexpr int kTeams = 2, kTeamWarps = 8, kMathWarps = kTeams * kTeamWarps, kEpilogueWarps = 2;
constexpr int kHalfTeam = kTeamWarps / 2;
constexpr int kThreads = (kMathWarps + kTeams + kEpilogueWarps) * kWarpSize;

// A tile is 16 weight rows. A stage holds a segment of one, which has a slab for each warp of a team. Its
// rows are padded against bank conflicts. After them it says where each quad's scales are, and then has
// those.
constexpr int kTileRows = gemv::kWarpRows, kSegmentBytes = kTeamWarps * gemv::kSlabRowBytes;
constexpr int kRowPitch = kSegmentBytes + 16;
constexpr int kPlacesOffset = kTileRows * kRowPitch, kScalesOffset = kPlacesOffset + 8 * 16;
constexpr int kMostStages = 12;
constexpr int kStagesInFlight = 4;  // From an H200. More only lengthen the queues that polls wait in

// Or a stage holds tiles of 16 keys with their values, or the results of the team's warps that attend.
constexpr int kItemRows = 8, kMostItems = 16;
constexpr int attending_warps(int head_size) { return head_size > 64 ? kHalfTeam : kTeamWarps; }
constexpr int key_tiles_per_stage(int row_bytes) { return row_bytes > 128 ? 2 : 4; }

// Blocks exchange chunks of 16 bytes, which are eight values of 16 bits. A vector has a column for each
// token, or with experts for each pair, in the order in which the MMA of its reader takes them.
struct Vector {
  int offset = 0;  // In a layer's exchanges
  int columns = 0;
  gemv::Order order = gemv::Order::dealt;
  bool is_shuffled = false;  // As Shuffle::pairs

  __device__ int place(uint32_t chunk, int column) const {
    const uint32_t slot = chunk / 16 * 16 + gemv::slot_of(chunk % 16, order, 4);
    return offset + (slot / 4 * columns + column) * 4 + slot % 4;
  }
};

// What the math warps read comes first, so that they miss few lines of the constant cache.
struct alignas(64) Product {
  int format = 0;  // As visit_formats() counts
  int row_bytes = 0, segments = 0, segment_k_tiles = 0;

  // Blocks share out the tiles. Experts' gates and ups count anew for each token and each of its choices.
  Divisor tiles;  // Of a token
  int all_tiles = 0, block_tiles = 0, sweep_tiles = 0;
  int first_tile = 0, block_step = 0;  // Of block 0, and from one block to the next
  int full_blocks = INT32_MAX;         // The later ones have a tile less

  // The experts' down projections are *joined*: a tile has the segments of every pair's expert in turn, so
  // that one block adds them all up. Where rows are short, each half of a stage has a pair of its own.
  Divisor row_segments;
  int halves_shift = 0, joined_pairs = 1;
  int side_bytes = 0;  // From the places and scales of a stage's first half to those of its second
  bool is_joined = false, is_routed = false;

  int columns = 0;
  Vector x;

  Divisor matrix_tiles;
  int tile_step = 1;                   // From one of a block's tiles to the next
  int gathered_tiles = kWarpSize / 4;  // Of a lone column, that an epilogue warp finishes at once
  // So many of a sweep's first stages are fetched where exchanges follow each other closely. A team has only
  // one of them on its way.
  int early_stages = 0;
  int tile_stride = 0, lower_rows = 0;  // In rows of the matrix: to the next tile, and to a tile's last 8
  gemv::ScaleKind scale_kind = gemv::ScaleKind::none;
  gemv::Call call;
};

struct Step {
  Product products[kProducts];

  attention::DecodeCall attention;
  int padded_head_size = 0, bands = 0;  // A band is up to kItemRows query heads of one KV head
  int waves = 0;                        // The most items of attention that a block can have
  int whole_keys = 0, least_span = 0;   // Contexts are split if one has more keys, in no smaller parts
  rope::Rotation rotation;
  Indices slots;
  moe::RouteParams routing;
  Divisor top_k;

  Rows<1> x;
  int tokens = 0, hidden = 0;
  float norm_eps = 0;
  float* norm_guards = nullptr;  // [layers, 2]; see prepare.cu

  // Layers take turns at three sets of exchanges. Offsets and sizes count chunks.
  uint4* exchanges = nullptr;
  int set_chunks = 0, clearing_threads = 0;
  Vector qkv;
  int splits_offset = 0, logits_offset = 0, squares_offsets[2] = {};

  // Shared memory has a Shared, the block's part of the residual stream, totals, choices and the ring.
  int totals_offset = 0, choices_offset = 0, ring_offset = 0, stage_bytes = 0, stages = 0;

  int layer_count = 0;
  Layer layers[kMostLayers];

  __host__ __device__ bool has_experts() const { return routing.experts > 0; }
  __device__ int product_after(int name) const { return name + 1 + (name == kOut && !has_experts()); }
  __device__ uint4* set_of(uint32_t layer) const { return exchanges + layer % 3 * set_chunks; }
};

// One token's attention with one band of heads, over a span of its keys.
struct Item {
  int token, kv_head, first_head, rows;  // Without rows there is no item
  int first_key, end_key;                // In the cache
  int64_t first_entry;                   // Of the request, in the page table
  int new_keys;                          // Of this step, back from the token's own. The last split has them
  int split, splits, index;              // The indices of a token's and band's splits are consecutive
  bool writes_cache, is_broken;

  __device__ int key_tiles() const { return ceil_div<uint32_t>(end_key - first_key, attention::kTileKeys); }
};

// Of a pair.
struct alignas(8) Choice {
  int expert;
  float weight;
};

constexpr int64_t kNoSlot = -1;

struct alignas(128) Shared {
  // A stage's copies have landed; the math warps are done with it; the epilogue warps are too.
  Barrier full[kMostStages], used[kMostStages], empty[kMostStages];
  Barrier scheduled, routed[2], weighed[2], task_ended;
  Item items[kMostItems + 1];
  int64_t cache_offsets[kMostTokens][2];  // Of a token's slot in K and in V, in bytes; kNoSlot for none
  alignas(16) float angles[kMostTokens][kMostHeadSize];

  float norm_factors[2][kMostTokens], score_scales[kItemRows];
  int result_stages[kTeams];
  union {
    struct {
      // Eight rows each of new keys, new values and zeros, which make a tile of keys and one of values.
      alignas(128) char new_rows[3 * kMostTokens * 2 * kMostHeadSize];
      char queries[kItemRows * (2 * kMostHeadSize + 16)];
    } heads;
    uint4 lone_column[kMathWarps][kWarpSize];  // On its way from the lanes that polled it to all the others
  };
};

// Calls visit(index, Tag<Format>()) for each format that the kernel has, until that returns true.
template <class T, class Visit>
__host__ __device__ inline bool visit_formats(Visit visit) {
  using namespace gemv;
  return visit(0, Tag<Int4<T, Int4Layout::usual>>()) || visit(1, Tag<Int4<T, Int4Layout::whole_tiles>>()) ||
         visit(2, Tag<Plain<T>>()) || visit(3, Tag<WidenedBytes<T, DType::e4m3>>()) ||
         visit(4, Tag<Fp4<T>>()) || visit(5, Tag<Int4<T, Int4Layout::short_groups>>());
}

// Puts a layer's addresses in the place of the first layer's.
__host__ __device__ inline void enter_layer(gemv::Problem& problem, const Matrix& matrix) {
  problem.weight.data = static_cast<const uint8_t*>(matrix.weight);
  if (problem.block_scales.entries.data)
    problem.block_scales.entries.data = static_cast<const uint8_t*>(matrix.scales);
  problem.epilogue.alpha.row.data = matrix.alpha, problem.epilogue.bias.row.data = matrix.bias;
}

// Marks all exchanges as missing, and fills in the norms' guards.
void prepare(const Step& step, const Gpu& gpu);

template <class T>
bool launch_step(const Step& step, const Gpu& gpu);

}  // namespace decodeops::layers
