// What the three kinds of warps in the latent kernel share: a ring of stages, each with a step of 64 keys.
#pragma once

#include <algorithm>

#include "attention/few_rows/products.cuh"
#include "attention/plan.cuh"
#include "device/warpgroup.cuh"

namespace decodeops::attention::latent {

constexpr int kLatentSize = 512;
constexpr int kStepTiles = 4;  // There is a loader warp for each, and a scorer warp
constexpr int kStepKeys = kStepTiles * kTileKeys;
constexpr int kGroupThreads = kStepTiles * kWarpSize;
constexpr int kMixerWarps = 8;  // Each has one slice of the latent's columns
constexpr int kSliceSize = kLatentSize / kMixerWarps;

constexpr int kSlabRowBytes = 128;

// A place in the ring, and which way round it is.
struct RingPosition {
  int stage = 0, parity = 0;

  __device__ void advance(const DecodeCall& call) {
    if (++stage == call.stages) stage = 0, parity ^= 1;
  }
};

// What the scorers tell each other and the mixers about a step, beside its weights.
template <int kRows>
struct alignas(16) StepNotes {
  float largest[kRows][kStepTiles];  // Of each tile's logits, if any asks for a raise
  float factors[kRows];              // On the sums so far, if there was a raise
  float sums[kRows][kStepTiles];     // These two only at a segment's last step
  float references[kRows];
  uint8_t asks_for_raise[kStepTiles];
  Barrier landed, weighed, mixed;

  __device__ bool has_raise() const { return uniform(at<int>(asks_for_raise)) != 0; }
};

// A block's shared memory. The stages follow it. Each holds a step's latents, then its rotary parts, which
// the weights replace once the scores are known.
template <class CacheType, int kRowCount, bool kFp8Queries = false>
struct Ring {
  using Cache = CacheType;
  static constexpr int kRows = kRowCount;
  static constexpr bool kFp8Scores = kFp8Queries;
  using Latents = Products<Cache, kLatentSize, 1>;
  using Ropes = Products<Cache, kRopeSize, 1>;
  using Operand = typename Latents::Operand;

  static constexpr int kQuerySlabs =
      kLatentSize / (kFp8Scores ? 128 : 64) + 1;  // The last is the rotary part
  static constexpr int kBands = kRows / kBandRows;
  static constexpr int kMaxStages = 4 / sizeof(Cache);
  static constexpr int kLatentBytes = kStepKeys * kLatentSize * sizeof(Cache);
  static constexpr int kStageBytes =
      kLatentBytes + std::max<int>(kStepKeys * kRopeSize * sizeof(Cache), kRows* kSlabRowBytes);

  Plan plan;
  Line line;  // Where the next agenda starts. This and the scale are here to spare the mixers' registers
  float kv_scale;
  Barrier queries_landed, queries_free, scorers_met;
  RowRules rules[kRows];
  StepNotes<kRows> notes[kMaxStages];
  alignas(1024) char queries[kQuerySlabs][kRows][kSlabRowBytes];

  static constexpr int bytes(int stages) { return sizeof(Ring) + stages * kStageBytes; }

  __device__ void init() {
    plan.init();
    queries_landed.init_unfenced(kGroupThreads);
    queries_free.init_unfenced(kGroupThreads);
    scorers_met.init_unfenced(kGroupThreads);
    for (StepNotes<kRows>& step : notes) {
      step.landed.init_unfenced(kGroupThreads);
      step.weighed.init_unfenced(kGroupThreads);
      step.mixed.init_unfenced(kMixerWarps * kWarpSize);
    }
  }

  __device__ SharedAddress latents(RingPosition at) const {
    return shared_address(this + 1) + at.stage * kStageBytes;
  }
  __device__ SharedAddress ropes(RingPosition at) const { return latents(at) + kLatentBytes; }
  __device__ SharedAddress weights(RingPosition at) const { return ropes(at); }
};

// Calls visit(first tile, whether it is the last step). Even a segment without keys has one step.
template <class Visit>
__device__ inline void for_each_step(const DecodeCall& call, const Segment& segment, Visit visit) {
  int tile = uniform(segment.first_tile);
  const int end = uniform(segment.end_tile);
#pragma unroll 1
  for (bool is_last = false; !is_last;) {
    const int next = tile_after(call, tile);
    is_last = next >= end;
    visit(tile, is_last);
    tile = next;
  }
}

// The i-th of the query rows whose scores or sums a lane holds.
__device__ inline int lane_row(int i) { return i / 2 * kBandRows + 2 * quad_lane() + i % 2; }

}  // namespace decodeops::attention::latent
