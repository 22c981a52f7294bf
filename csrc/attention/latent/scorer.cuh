// The warps that turn each step's keys into softmax weights.
//
// As in products.cuh, keys are the rows of the product. A lane's scores[band][2 * i + j] is key
// quad_id() + 8 * i of its warp's tile, for query row lane_row(2 * band + j).
#pragma once

#include "attention/latent/queries.cuh"

namespace decodeops::attention::latent {

template <class Cache, int kRows>
class Scorer {
  using Shared = Ring<Cache, kRows>;
  using Latents = typename Shared::Latents;
  using Ropes = typename Shared::Ropes;
  using Operand = typename Shared::Operand;
  using Notes = StepNotes<kRows>;
  static constexpr int kBands = Shared::kBands, kLaneRows = 2 * kBands;
  using Scores = float[kBands][4];

  // A segment's softmax so far. Its weights are 2^(logit - reference).
  struct Progress {
    PerRow<float, kRows> references;
    float sums[kLaneRows] = {};  // Over the lane's own keys

    __device__ Progress() {
      for (float& reference : references.held) reference = Softmax().max;
    }
  };

 public:
  __device__ Scorer(const LatentCall& call, Shared& ring, int first_row, int warp)
      : call_(call), ring_(ring), queries_(call, ring, first_row), warp_(warp) {}

  __device__ void run() {
    sync_warps();
    wait_for_inputs();
    const float kv_scale = load_float(call_.k_scale, 0, 1);
    if (warp_ == 0 && lane_id() == 0) ring_.kv_scale = kv_scale;
    const float scale = call_.sm_scale * kLog2E * kv_scale;
    const auto weigh_segments = [&](const Agenda& agenda, int first) {
#pragma unroll 1
      for (int i = 0, count = uniform(agenda.count); i < count; ++i)
        weigh(agenda.segments[i], first + i, scale);
    };
    ring_.plan.for_each_agenda(weigh_segments, [] {});
  }

 private:
  __device__ void weigh(const Segment& segment, int number, float scale) {
    ring_.queries_landed.wait(number & 1);
    queries_.prepare(segment.request, scale);
    meet();

    Progress progress;
    for_each_step(call_, segment, [&](int first_tile, bool is_last) {
      Notes& notes = ring_.notes[position_.stage];
      notes.landed.wait(position_.parity);
      Scores scores = {};
      score(scores);
      if (is_last) ring_.queries_free.arrive();
      to_logits(scores, segment, first_tile + warp_);

      float references[kLaneRows];
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) references[i] = progress.references.of_lane_row(i);
      report_largest(scores, references, notes);
      meet();  // From here on, nobody reads this step's rotary parts
      if (notes.has_raise()) raise_references(progress, references, notes);
      store_weights(scores, references, progress.sums);
      if (is_last) report_totals(progress, notes);
      notes.weighed.arrive();
      position_.advance(call_);
    });
  }

  __device__ void meet() {
    ring_.scorers_met.arrive();
    ring_.scorers_met.wait(meetings_++ & 1);
  }

  // Tensor cores round their sums towards zero, so one chain of 36 products would lose 5 bits. Every three
  // slabs have their own. Within it, a batch of keys is loaded while the one before is multiplied.
  __device__ void score(Scores& scores) const {
    using Tile = typename Latents::Tile;
    constexpr int kChainSlabs = 3, kSlabChunks = kSlabSize * sizeof(Cache) / 16;
    const int first_key = warp_ * kTileKeys;
    const SharedAddress latents =
        Tile::skip_rows(ring_.latents(position_) + Latents::key_offset(), first_key);
    const SharedAddress ropes =
        Ropes::Tile::skip_rows(ring_.ropes(position_) + Ropes::key_offset(), first_key);
    const SharedAddress queries = uniform(shared_address(ring_.queries));
    constexpr int kBatch = kRows > 32 ? 2 : 4;
#pragma unroll 1
    for (int first = 0; first < kQuerySlabs; first += kChainSlabs) {
      Scores chain;
#pragma unroll
      for (int step = 0; step < kChainSlabs * kStepsPerSlab; step += kBatch) {
        const int slab = first + step / kStepsPerSlab;
        const bool is_rope = step / kStepsPerSlab == kChainSlabs - 1 && slab == kQuerySlabs - 1;
        const SharedAddress from = is_rope ? ropes : Tile::skip_chunks(latents, slab * kSlabChunks);
        uint32_t keys[kBatch][4];
#pragma unroll
        for (int i = 0; i < kBatch; i += 2)
          Latents::load_keys(keys[i], keys[i + 1], from, step % kStepsPerSlab + i);
        const SharedAddress q = queries + first * sizeof(ring_.queries[0]);
        step == 0 ? issue_product<Operand>(chain, keys, q, 0)
                  : issue_product<Operand, true>(chain, keys, q, step);
        wgmma_wait<1>();
      }
      finish_product(chain);
#pragma unroll
      for (int i = 0; i < 4 * kBands; ++i)
        scores[i / 4][i % 4] = __fadd_rn(scores[i / 4][i % 4], chain[i / 4][i % 4]);
    }
  }

  __device__ void to_logits(Scores& scores, const Segment& segment, int tile) const {
#pragma unroll
    for (int i = 0; i < 4 * kBands; ++i) {
      float& score = scores[i / 4][i % 4];
      score = __fmul_rn(score, ring_.scales[lane_row(i / 4 * 2 + i % 2)]);
    }
    const bool exists = tile < segment.end_tile;
    const int first_new_key = tile * kTileKeys - segment.request.prefix();
    if (exists && first_new_key + kTileKeys <= 0) return;
#pragma unroll
    for (int half_tile = 0; half_tile < 2; ++half_tile) {
      const int new_key = exists ? first_new_key + 8 * half_tile + quad_id() : kMaxQueryTokens;
      const uint32_t bit = new_key >= 0 && new_key < kMaxQueryTokens ? 1u << new_key : 0;
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
        if (new_key >= 0 && !(ring_.visible[lane_row(i)] & bit))
          scores[i / 2][2 * half_tile + i % 2] = -INFINITY;
      }
    }
  }

  __device__ static float larger_logit(const Scores& logits, int i) {
    return fmaxf(logits[i / 2][i % 2], logits[i / 2][2 + i % 2]);
  }

  __device__ void report_largest(const Scores& logits, const float (&references)[kLaneRows],
                                 Notes& notes) const {
    bool exceeds = false;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) exceeds |= larger_logit(logits, i) - references[i] > kHeadroom;
    const bool asks = __any_sync(kAllLanes, exceeds);
    if (lane_id() == 0) notes.asks_for_raise[warp_] = asks;
    if (!asks) {
      for (int row = lane_id(); row < kRows; row += kWarpSize) notes.largest[row][warp_] = -INFINITY;
      return;
    }
    float largest[kLaneRows];
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) largest[i] = max_lanes<4>(larger_logit(logits, i));
    store_by_row(notes.largest, largest);
  }

  __device__ void store_by_row(float (&table)[kRows][kStepTiles], const float (&values)[kLaneRows]) const {
    if (quad_id() != 0) return;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) table[lane_row(i)][warp_] = values[i];
  }

  // Each row decides for itself, so its bits do not depend on which rows share its block.
  __device__ void raise_references(Progress& progress, float (&references)[kLaneRows], Notes& notes) const {
    PerRow<float, kRows> factors;
#pragma unroll
    for (int i = 0; i < factors.kHeld; ++i) {
      const float4 tiles = at<float4>(notes.largest[factors.held_row(i)]);
      const float largest = fmaxf(fmaxf(tiles.x, tiles.y), fmaxf(tiles.z, tiles.w));
      const float old = progress.references.held[i], raised = largest - old > kHeadroom ? largest : old;
      progress.references.held[i] = raised;
      factors.held[i] = fast_exp2(old - raised);
    }
    publish(notes.factors, factors);
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      references[i] = progress.references.of_lane_row(i);
      progress.sums[i] = __fmul_rn(progress.sums[i], factors.of_lane_row(i));
    }
  }

  // For values that all scorers agree on.
  __device__ void publish(float (&table)[kRows], const PerRow<float, kRows>& values) const {
    if (warp_ != 0 || lane_id() >= kRows) return;
#pragma unroll
    for (int i = 0; i < values.kHeld; ++i) table[values.held_row(i)] = values.held[i];
  }

  // As the mixers' B operand: a slab with a row for each query row.
  __device__ void store_weights(const Scores& logits, const float (&references)[kLaneRows],
                                float (&sums)[kLaneRows]) const {
    const SharedAddress slab =
        ring_.weights(position_) + Slab::offset(quad_id(), 2 * warp_) + 4 * quad_lane();
#pragma unroll
    for (int i = 0; i < 2 * kBands; ++i) {
      const int band = i / 2, half_tile = i % 2;
      float pair[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float weight = fast_exp2(logits[band][2 * half_tile + j] - references[2 * band + j]);
        sums[2 * band + j] = __fadd_rn(sums[2 * band + j], weight);
        pair[j] = weight * Shared::kWeightScale;
      }
      store_shared(Slab::skip_rows(Slab::skip_chunks(slab, half_tile), band * kBandRows),
                   transpose_matrix(pack<Operand>(pair[0], pair[1])));
    }
    fence_async_proxy();
  }

  __device__ void report_totals(Progress& progress, Notes& notes) const {
#pragma unroll
    for (float& sum : progress.sums) sum = sum_lanes<4>(sum);
    store_by_row(notes.sums, progress.sums);
    publish(notes.references, progress.references);
  }

  const LatentCall& call_;
  Shared& ring_;
  const QueryRows<Cache, kRows> queries_;
  const int warp_;
  RingPosition position_;
  int meetings_ = 0;
};

}  // namespace decodeops::attention::latent
