// What the three kinds of warps in the latent kernel share: a ring of stages, each with a step of 64 keys.
#pragma once

#include <algorithm>

#include "attention/plan.cuh"
#include "attention/queries.cuh"
#include "device/warpgroup.cuh"

namespace decodeops::attention::latent {

constexpr int kStepTiles = 4;  // There is a loader warp for each, and a scorer warp
constexpr int kStepKeys = kStepTiles * kTileKeys;
constexpr int kGroupThreads = kStepTiles * kWarpSize;
constexpr int kMixerWarps = 8;  // Each has one slice of the latent's columns
constexpr int kSliceSize = kLatentSize / kMixerWarps;

constexpr int kSlabSize = 16 * kStepsPerSlab;  // Columns
constexpr int kSlabRowBytes = 2 * kSlabSize;
constexpr int kQuerySlabs = (kLatentSize + kRopeSize) / kSlabSize;  // The last is the rotary part

// A row's reference logit is raised only when a logit passes it by this much, so weights are at most
// 2^kHeadroom. After a segment's first step that is rare.
constexpr int kHeadroom = 8;

struct LatentCall : DecodeCall {
  Rows<2> q_rope;
};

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
template <class Cache, int kRows>
struct Ring {
  using Latents = Products<Cache, kLatentSize, 1>;
  using Ropes = Products<Cache, kRopeSize, 1>;
  using Operand = typename Latents::Operand;

  static constexpr int kBands = kRows / kBandRows;
  static constexpr int kMaxStages = 4 / sizeof(Cache);
  static constexpr int kLatentBytes = kStepKeys * kLatentSize * sizeof(Cache);
  static constexpr int kStageBytes =
      kLatentBytes + std::max<int>(kStepKeys * kRopeSize * sizeof(Cache), kRows* kSlabRowBytes);
  static constexpr float kWeightScale = kIsHalf<Operand> ? Latents::kWeightScale / (1 << kHeadroom) : 1;

  Plan plan;
  Line line;  // Where the next agenda starts. This and the scale are here to spare the mixers' registers
  float kv_scale;
  Barrier queries_landed, queries_free, scorers_met;
  alignas(8) float scales[kRows];  // From a row's scores to base-2 logits
  uint32_t visible[kRows];         // Bit j: the row sees its request's j-th new key
  StepNotes<kRows> notes[kMaxStages];
  alignas(1024) char queries[kQuerySlabs][kRows][kSlabRowBytes];

  static constexpr int bytes(int stages) { return sizeof(Ring) + stages * kStageBytes; }

  __device__ void init() {
    plan.init();
    queries_landed.init(kGroupThreads);
    queries_free.init(kGroupThreads);
    scorers_met.init(kGroupThreads);
    for (StepNotes<kRows>& step : notes) {
      step.landed.init(kGroupThreads);
      step.weighed.init(kGroupThreads);
      step.mixed.init(kMixerWarps * kWarpSize);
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

// What is kept once for each query row is spread over a warp: lane l holds that of rows l and l + 32.
template <class T, int kRows>
struct PerRow {
  static constexpr int kHeld = ceil_div(kRows, kWarpSize);
  T held[kHeld];

  __device__ static int held_row(int i) { return (i * kWarpSize + lane_id()) % kRows; }
  __device__ T of_lane_row(int i) const {
    return from_lane(held[i / 2 * kBandRows / kWarpSize], lane_row(i));
  }
};

}  // namespace decodeops::attention::latent
