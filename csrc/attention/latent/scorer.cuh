// The warps that turn each step's keys into softmax weights.
//
// As in products.cuh, keys are the rows of the product. A lane's scores[band][2 * i + j] is key
// quad_id() + 8 * i of its warp's tile, for query row lane_row(2 * band + j).
#pragma once

#include "attention/latent/queries.cuh"

namespace decodeops::attention::latent {

template <class Shared>
class Scorer {
  static constexpr int kRows = Shared::kRows;
  using Latents = typename Shared::Latents;
  using Ropes = typename Shared::Ropes;
  using Operand = typename Shared::Operand;
  using Notes = StepNotes<kRows>;
  static constexpr int kBands = Shared::kBands, kLaneRows = 2 * kBands;
  using Scores = float[kBands][4];

  using Softmaxes = Softmax[kLaneRows];  // Each sums only the lane's own keys

 public:
  __device__ Scorer(const DecodeCall& call, Shared& ring, int first_row, int warp)
      : call_(call), ring_(ring), queries_(call, ring, first_row), warp_(warp) {}

  __device__ void run() {
    sync_warps();
    wait_for_inputs();
    const PendingFloat q_scale(call_.q_scale, 0);
    const float kv_scale = load_float(call_.k_scale, 0, 1);
    if (warp_ == 0 && lane_id() == 0) ring_.kv_scale = kv_scale;
    const float scale = call_.sm_scale * kLog2E * q_scale.get(call_.q_scale, 1) * kv_scale;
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
    queries_.prepare(segment, scale);
    meet();

    const RequestLogits<false> to_logits(call_, segment.request, segment.end_key());
    Softmaxes softmaxes;
    for_each_step(call_, segment, [&](int first_tile, bool is_last) {
      Notes& notes = ring_.notes[position_.stage];
      notes.landed.wait(position_.parity);
      Scores scores = {};
      score(scores);
      if (is_last) ring_.queries_free.arrive();
      const int first_key = (first_tile + warp_) * kTileKeys;
      to_logits(
          scores, first_key, first_key + kTileKeys,
          [&](int i) -> const RowRules& { return ring_.rules[lane_row(i / 4 * 2 + i % 2)]; }, quad_id(),
          [](int i) { return i % 4 / 2 * 8; });

      report_largest(scores, softmaxes, notes);
      meet();  // From here on, nobody reads this step's rotary parts
      if (notes.has_raise()) raise_references(softmaxes, notes);
      store_weights(scores, softmaxes);
      if (is_last) report_totals(softmaxes, notes);
      notes.weighed.arrive();
      position_.advance(call_);
    });
  }

  __device__ void meet() {
    ring_.scorers_met.arrive();
    ring_.scorers_met.wait(meetings_++ & 1);
  }

  // Tensor cores round their sums towards zero, so a chain of them takes only three slabs, or one in FP8.
  // Within it, a slab of keys is loaded while the one before is multiplied.
  __device__ void score(Scores& scores) const {
    using Tile = typename Latents::Tile;
    constexpr int kChainSlabs = Shared::kFp8Scores ? 1 : 3,
                  kSlabChunks = Tile::kChunks / (Shared::kQuerySlabs - 1);
    const int first_key = warp_ * kTileKeys;
    const SharedAddress latents =
        Tile::skip_rows(ring_.latents(position_) + Latents::key_offset(), first_key);
    const SharedAddress ropes =
        Ropes::Tile::skip_rows(ring_.ropes(position_) + Ropes::key_offset(), first_key);
    const SharedAddress queries = uniform(shared_address(ring_.queries));
#pragma unroll 1
    for (int first = 0; first < Shared::kQuerySlabs; first += kChainSlabs) {
      Scores chain;
#pragma unroll
      for (int slab = 0; slab < kChainSlabs; ++slab) {
        const bool is_rope = slab == kChainSlabs - 1 && first + slab == Shared::kQuerySlabs - 1;
        const SharedAddress from = is_rope ? ropes : Tile::skip_chunks(latents, (first + slab) * kSlabChunks);
        uint32_t keys[kStepsPerSlab][4];
#pragma unroll
        for (int i = 0; i < kStepsPerSlab; i += 2) {
          if constexpr (Shared::kFp8Scores) {  // The rotary parts fill half a slab, and then meet zeros
            load_matrices(keys[i], Tile::skip_chunks(from, is_rope ? 0 : 2 * i));
            load_matrices(keys[i + 1], Tile::skip_chunks(from, is_rope ? 2 : 2 * i + 2));
          } else {
            Latents::load_keys(keys[i], keys[i + 1], from, i);
          }
        }
        using Factor = std::conditional_t<Shared::kFp8Scores, e4m3, Operand>;
        const SharedAddress q = queries + first * sizeof(ring_.queries[0]);
        slab == 0 ? issue_product<Factor>(chain, keys, q, 0)
                  : issue_product<Factor, true>(chain, keys, q, slab * kStepsPerSlab);
        wgmma_wait<1>();
      }
      finish_product(chain);
#pragma unroll
      for (int i = 0; i < 4 * kBands; ++i)
        scores[i / 4][i % 4] = __fadd_rn(scores[i / 4][i % 4], chain[i / 4][i % 4]);
    }
  }

  __device__ static float larger_logit(const Scores& logits, int i) {
    return fmaxf(logits[i / 2][i % 2], logits[i / 2][2 + i % 2]);
  }

  __device__ void report_largest(const Scores& logits, const Softmaxes& softmaxes, Notes& notes) const {
    bool exceeds = false;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) exceeds |= softmaxes[i].is_passed_by(larger_logit(logits, i));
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

  __device__ void raise_references(Softmaxes& softmaxes, Notes& notes) const {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const float4 tiles = at<float4>(notes.largest[lane_row(i)]);
      const float factor = softmaxes[i].raise(fmaxf(fmaxf(tiles.x, tiles.y), fmaxf(tiles.z, tiles.w)));
      if (warp_ == 0 && quad_id() == 0) notes.factors[lane_row(i)] = factor;
    }
  }

  // As the mixers' B operand: a slab with a row for each query row.
  __device__ void store_weights(const Scores& logits, Softmaxes& softmaxes) const {
    const SharedAddress slab =
        ring_.weights(position_) + Slab::offset(quad_id(), 2 * warp_) + 4 * quad_lane();
#pragma unroll
    for (int i = 0; i < 2 * kBands; ++i) {
      const int band = i / 2, half_tile = i % 2;
      float pair[2];
#pragma unroll
      for (int j = 0; j < 2; ++j)
        pair[j] = softmaxes[2 * band + j].weigh(logits[band][2 * half_tile + j]) * kWeightScale<Operand>;
      store_shared(Slab::skip_rows(Slab::skip_chunks(slab, half_tile), band * kBandRows),
                   transpose_matrix(pack<Operand>(pair[0], pair[1])));
    }
    fence_async_proxy();
  }

  __device__ void report_totals(const Softmaxes& softmaxes, Notes& notes) const {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const float sum = sum_lanes<4>(softmaxes[i].sum);
      if (quad_id() == 0) notes.sums[lane_row(i)][warp_] = sum;
      if (quad_id() == 0 && warp_ == 0) notes.references[lane_row(i)] = softmaxes[i].reference;
    }
  }

  const DecodeCall& call_;
  Shared& ring_;
  const QueryRows<Shared> queries_;
  const int warp_;
  RingPosition position_;
  int meetings_ = 0;
};

}  // namespace decodeops::attention::latent
