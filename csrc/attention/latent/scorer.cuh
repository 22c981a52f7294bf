// The warps that fill the ring, and turn each step's keys into softmax weights.
//
// As in products.cuh, keys are the rows of the product. A lane's scores[band][2 * i + j] is key
// quad_id() + 8 * i of its warp's tile, for query row lane_row(2 * band + j).
#pragma once

#include "attention/latent/feeder.cuh"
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
  using Softmaxes = Softmax[kLaneRows];  // A lane sums only its own keys. `max` is the reference logit

 public:
  __device__ Scorer(const LatentCall& call, Shared& ring, int first_row, int warp)
      : call_(call), ring_(ring), queries_(call, ring, first_row), warp_(warp) {}

  __device__ void run() {
    warm_parameters(call_);
    sync_warps();
    ring_.plan.for_each_agenda([&](const Agenda& agenda, int) { weigh_segments(agenda); }, [] {});
  }

 private:
  // With stages to spare, one is left to the mixers, so that a refill need not wait for them.
  __device__ int steps_ahead() const { return call_.stages - (call_.stages > 2); }

  __device__ void weigh_segments(const Agenda& agenda) {
    Feeder<Cache, kRows> feeder(call_, ring_, position_, agenda, warp_);
    if (ring_.plan.is_guess(agenda)) wait_for_inputs();
    const int count = uniform(agenda.count);
    if (count == 0) return;
    feeder.fetch_page();
    const PendingFloat kv_scale(call_.k_scale, 0);
    queries_.copy(agenda.segments[0].request);
#pragma unroll 1
    for (int step = 0; step < steps_ahead(); ++step) feeder.copy_step();
    if (threadIdx.x == 0) ring_.kv_scale = kv_scale.get(call_.k_scale, 1);
    const float scale = call_.sm_scale * kLog2E * kv_scale.get(call_.k_scale, 1);

#pragma unroll 1
    for (int number = 0; number < count; ++number) {
      const Segment& segment = agenda.segments[number];
      // Later queries were copied just ahead of the newest step.
      wait_for_all_but(number == 0 ? steps_ahead() : 1);
      queries_.prepare(segment.request, scale);
      meet();

      Softmaxes softmax;
      for_each_step(call_, segment, [&](int first_tile, bool is_last) {
        Notes& notes = ring_.notes[position_.stage];
        Scores scores = {};
        wait_for_all_but(steps_ahead() - 1);
        score(scores);
        to_logits(scores, segment, first_tile + warp_);
        report_largest(scores, softmax, notes);
        meet();  // From here on, nobody reads the queries or the rotary parts for this step
        if (notes.has_raise()) raise_references(softmax, notes);
        store_weights(scores, softmax);
        if (is_last) report_sums(softmax, notes);
        notes.weighed.arrive();
        position_.advance(call_);

        if (is_last && number + 1 < count) queries_.copy(agenda.segments[number + 1].request);
        feeder.copy_step();
      });
    }
  }

  __device__ static void wait_for_all_but(int groups) {
    wait_for_copies<3>();
    if (groups < 3) wait_for_copies<2>();
    if (groups < 2) wait_for_copies<1>();
    if (groups < 1) wait_for_copies<0>();
    __syncwarp();
  }

  __device__ void meet() {
    ring_.scorers_met.arrive();
    ring_.scorers_met.wait(meetings_++ & 1);
  }

  // Each batch of operands is loaded while the one before is multiplied.
  __device__ void score(Scores& scores) const {
    constexpr int kBlocks = Latents::kBlocks + Ropes::kBlocks, kBatch = kRows > 16 || Latents::kIsFp8 ? 4 : 6;
    const int first_key = warp_ * kTileKeys;
    const SharedAddress latents =
        Latents::Tile::skip_rows(ring_.latents(position_) + Latents::key_offset(), first_key);
    const SharedAddress ropes =
        Ropes::Tile::skip_rows(ring_.ropes(position_) + Ropes::key_offset(), first_key);
#pragma unroll
    for (int first = 0; first < kBlocks; first += kBatch) {
      uint32_t keys[kBatch][4];
#pragma unroll
      for (int i = 0; i < kBatch; i += 2) {
        if (first + i < Latents::kBlocks) {
          Latents::load_keys(keys[i], keys[i + 1], latents, first + i);
        } else {
          Ropes::load_keys(keys[i], keys[i + 1], ropes, first + i - Latents::kBlocks);
        }
      }
      start_product<Operand, true>(scores, keys, shared_address(ring_.queries), first);
      wait_for_products<1>();
    }
    finish_product(scores);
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

  __device__ void report_largest(const Scores& logits, const Softmaxes& softmax, Notes& notes) const {
    bool exceeds = false;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) exceeds |= larger_logit(logits, i) - softmax[i].max > kHeadroom;
    const bool asks = __any_sync(kAllLanes, exceeds);
    if (lane_id() == 0) notes.asks_for_raise[warp_] = asks;
    if (!asks) {
      for (int row = lane_id(); row < kRows; row += kWarpSize) notes.largest[row][warp_] = -INFINITY;
      return;
    }
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const float largest = max_lanes<4>(larger_logit(logits, i));
      if (quad_id() == 0) notes.largest[lane_row(i)][warp_] = largest;
    }
  }

  // Each row decides for itself, so its bits do not depend on which rows share its block.
  __device__ void raise_references(Softmaxes& softmax, Notes& notes) const {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const float4 tiles = at<float4>(notes.largest[lane_row(i)]);
      const float largest = fmaxf(fmaxf(tiles.x, tiles.y), fmaxf(tiles.z, tiles.w));
      const float reference = largest - softmax[i].max > kHeadroom ? largest : softmax[i].max;
      const float factor = fast_exp2(softmax[i].max - reference);
      softmax[i] = {reference, __fmul_rn(softmax[i].sum, factor)};
      if (warp_ == 0 && quad_id() == 0) notes.factors[lane_row(i)] = factor;
    }
  }

  // As the mixers' B operand: a slab with a row for each query row.
  __device__ void store_weights(const Scores& logits, Softmaxes& softmax) const {
    const SharedAddress slab =
        ring_.weights(position_) + Slab::offset(quad_id(), 2 * warp_) + 4 * quad_lane();
#pragma unroll
    for (int i = 0; i < 2 * kBands; ++i) {
      const int band = i / 2, half_tile = i % 2;
      float pair[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        Softmax& row = softmax[2 * band + j];
        const float weight = fast_exp2(logits[band][2 * half_tile + j] - row.max);
        row.sum = __fadd_rn(row.sum, weight);
        pair[j] = weight * Shared::kWeightScale;
      }
      store_shared(Slab::skip_rows(Slab::skip_chunks(slab, half_tile), band * kBandRows),
                   transpose_matrix(pack<Operand>(pair[0], pair[1])));
    }
    publish_operand();
  }

  __device__ void report_sums(const Softmaxes& softmax, Notes& notes) const {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const float sum = sum_lanes<4>(softmax[i].sum);
      if (quad_id() == 0) notes.sums[lane_row(i)][warp_] = sum;
      if (warp_ == 0 && quad_id() == 0) notes.references[lane_row(i)] = softmax[i].max;
    }
  }

  const LatentCall& call_;
  Shared& ring_;
  const QueryLoader<Cache, kRows> queries_;
  const int warp_;
  RingPosition position_;
  int meetings_ = 0;
};

}  // namespace decodeops::attention::latent
