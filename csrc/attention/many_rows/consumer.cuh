// The many-rows mainloop: a warpgroup takes 64 query rows through tiles of keys, with wgmma.
// docs/attention-kernel.md has a drawing of what overlaps.
//
// A lane holds two rows. Element [n][2 * i + j] of a product is row quad_id() + 8 * i of its warp's 16, and
// column 8 * n + 2 * quad_lane() + j.
#pragma once

#include <algorithm>

#include "attention/many_rows/context.cuh"

namespace decodeops::attention {

// A latent has more columns than one warpgroup has accumulators. So a second one takes half of them, and
// kFollows the first: it is handed the weights, and computes no scores.
template <class Shape, bool kFollows = false>
class Consumer {
  using Operand = typename Shape::Operand;
  static constexpr int kN8 = Shape::kColumns < 128 ? Shape::kColumns / 8 : 16;  // Of one wgmma
  static constexpr int kParts = Shape::kColumns / (8 * kN8);
  // The tensor cores truncate what they add up, and the FP8 ones to few bits. So a long score is the sum of
  // several spans of slabs.
  static constexpr int kSpanSlabs = Shape::kFp8Scores ? 1 : Shape::kScoreSlabs == 9 ? 3 : Shape::kScoreSlabs;

 public:
  using Scores = float[Shape::kKeys / 8][4];
  using Weights = uint32_t[Shape::kKeys / 16][4];

  // The rows' results, not yet normalised.
  struct Result {
    Softmax softmax[2];
    float out[kParts][kN8][4] = {};
  };

  // `warp` counts the warps of all consumers.
  __device__ Consumer(const MainloopContext<Shape>& context, int warp)
      : context_(context),
        shared_(context.shared),
        ready_(shared_.tiles, context.layout.stages),
        used_(ready_),
        queries_(shared_.queries, context.layout.query_stages),
        values_(shared_.values, 1),
        warp_(Shape::kIsLatent ? warp % 4 : warp) {}

  __device__ int first_row() const { return warp_ * kWarpRows; }  // The warp's, in the block
  __device__ int row(int i) const { return first_row() + quad_id() + 8 * i; }

  // Takes bf16 queries to fp16, up to the block's row `rows`. Returns the factor on the scores of the warp's
  // row lane_id() % 16.
  __device__ float fit_queries(int rows) {
    queries_.wait_until_full();
    const int slab_bytes = context_.layout.rows * 128, first = warp_ / 4 * kWarpgroupRows;
    float* factors = shared_.score_factors[queries_.stage()];
#pragma unroll 1
    for (int four = first + warp_ % 4 * 4; four < min(rows, first + kWarpgroupRows); four += kWarpRows) {
      const int row = four + lane_id() / 8;
      const SharedAddress chunk = context_.queries(queries_.stage()) + Slab::offset(row, lane_id() % 8);
      uint4 pairs[Shape::kScoreSlabs];
      Fp16Fit<8> fit;
#pragma unroll
      for (int i = 0; i < Shape::kScoreSlabs; ++i) fit.show(pairs[i] = load_shared(chunk + i * slab_bytes));
      fit.agree();
#pragma unroll
      for (int i = 0; i < Shape::kScoreSlabs; ++i)
        store_shared(chunk + i * slab_bytes, fit.convert(pairs[i]));
      if (lane_id() % 8 == 0) factors[row] = fit.factor_on_scores();
    }
    fence_async_proxy();
    arrive_at_meeting(), wait_for_meeting();
    const int row = first_row() + lane_id() % kWarpRows;
    return row < rows ? factors[row] : 0;
  }

  // One work item, of one tile at least. `tiles` has is_last(), next() and to_logits(scores, rules of row 0).
  template <class Tiles>
  __device__ void attend(Tiles& tiles, Result& result) {
    if constexpr (!kFollows) queries_.wait_until_full();
    if constexpr (Shape::kIsLatent) {
      attend_to_latents(tiles, result);
    } else {
      attend_overlapped(tiles, result);
    }
  }

  // Writes the consumer's columns of a lane's i-th row, up to `columns`. By a whole warp.
  template <class T>
  __device__ static void store(const Result& result, int i, float factor, T* row, int columns) {
    factor *= 1 / kWeightScale<Operand>;
    const auto pair = [&](int n) {
      const float* values = &result.out[n / kN8][n % kN8][2 * i];
      return float2{__fmul_rn(values[0], factor), __fmul_rn(values[1], factor)};
    };
    // Neighbouring lanes swap 16-bit pairs, so that each store fills whole sectors.
    const bool is_odd = lane_id() % 2;
    const int first =
        kFollows * Shape::kColumns + (sizeof(T) == 4 ? 2 * quad_lane() : 8 * is_odd + quad_lane() / 2 * 4);
    T* const to = row + first;
    const int left = !Shape::kIsLatent ? columns - first : columns ? Shape::kColumns : 0;
#pragma unroll
    for (int n = 0; n < kParts * kN8; n += sizeof(T) == 4 ? 1 : 2) {
      if constexpr (sizeof(T) == 4) {
        if (8 * n < left) at<float2>(to + 8 * n) = pair(n);
      } else {
        const uint32_t low = pack<T>(pair(n).x, pair(n).y), high = pack<T>(pair(n + 1).x, pair(n + 1).y);
        const uint32_t other = __shfl_xor_sync(kAllLanes, is_odd ? low : high, 1);
        if (8 * n < left) at<uint2>(to + 8 * n) = {is_odd ? other : low, is_odd ? high : other};
      }
    }
  }

 private:
  // A tile's softmax runs while the tensor cores add up the values of the tile before. Two consumers also
  // take turns at issuing products, so that each one's softmax falls beside the other's.
  template <class Tiles>
  __device__ void attend_overlapped(Tiles& tiles, Result& result) {
    Scores scores;
    Weights weights;
    issue_scores(scores, take_stage());
    wgmma_wait<0>();
#pragma unroll 1
    for (bool is_first = true;; is_first = false) {
      fence_registers(scores);
      add_later_spans(scores, context_.stage(used_.stage()));
      used_.release();
      if (tiles.is_last()) queries_.release();
      float factors[2];
      weigh(scores, tiles, result.softmax, factors);
      finish_values(result);
      if (!is_first) used_.release(), rescale(result, factors);
      pack_all(weights, scores);
      if (tiles.is_last()) break;

      tiles.next();
      const SharedAddress keys = take_stage();
      wait_for_turn();
      issue_scores(scores, keys);
      issue_values(result, weights, take_stage());
      pass_turn();
      wgmma_wait<1>();
    }
    issue_values(result, weights, take_stage());
    sum_quads(result.softmax);
    finish_values(result);
    used_.release();
  }

  // Two latent tiles fill shared memory, and one must be loading. So the products of a tile end before those
  // of the next begin.
  template <class Tiles>
  __device__ void attend_to_latents(Tiles& tiles, Result& result) {
    for (;; tiles.next()) {
      const int slot = ready_.stage(), phase = ready_.phase();
      const SharedAddress stage = take_stage();
      // The weights pass from lane to lane, in the place of the rotary parts.
      const SharedAddress mailbox =
          stage + Shape::kStageBytes - Shape::kSlabBytes + (warp_ * kWarpSize + lane_id()) * 16;
      Softmax* const handed_on = &shared_.handed_on[slot][row(0)];
      Weights weights;
      float factors[2];
      if constexpr (kFollows) {
        shared_.weighed[slot].wait(phase);
#pragma unroll
        for (int i = 0; i < Shape::kKeys / 16; ++i) {
          const uint4 words = load_shared(mailbox + i * kWarpgroupThreads * 16);
          weights[i][0] = words.x, weights[i][1] = words.y, weights[i][2] = words.z, weights[i][3] = words.w;
        }
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const Softmax leader = handed_on[8 * i];
          factors[i] = result.softmax[i].move_to(leader.reference);
          result.softmax[i].sum = leader.sum;
        }
      } else {
        Scores scores;
        issue_scores(scores, stage);
        finish_product(scores);
        add_later_spans(scores, stage);
        arrive_at_meeting();
        if (tiles.is_last()) queries_.release();
        weigh(scores, tiles, result.softmax, factors);
        pack_all(weights, scores);
        if (tiles.is_last()) sum_quads(result.softmax);
        wait_for_meeting();
#pragma unroll
        for (int i = 0; i < Shape::kKeys / 16; ++i)
          store_shared<uint4>(mailbox + i * kWarpgroupThreads * 16,
                              {weights[i][0], weights[i][1], weights[i][2], weights[i][3]});
        if (quad_lane() == 0) handed_on[0] = result.softmax[0], handed_on[8] = result.softmax[1];
        shared_.weighed[slot].arrive();
      }
      rescale(result, factors);
      if (Shape::kWidensAside) release_by_lanes(used_, shared_.tiles), values_.wait_until_full();
      issue_values(
          result, weights,
          (Shape::kWidensAside ? context_.values_aside() : stage) + kFollows * Shape::kValueBytes / 2);
      finish_values(result);
      Shape::kWidensAside ? values_.release() : release_by_lanes(used_, shared_.tiles);
      if (tiles.is_last()) return;
    }
  }

  __device__ SharedAddress take_stage() {
    const SharedAddress stage = context_.stage(ready_.stage());
    (Shape::kWidensInPlace ? shared_.widened[ready_.stage()] : ready_.full()).wait(ready_.phase());
    if (!Shape::kWidensInPlace) fence_async_proxy();
    ready_.advance();
    return stage;
  }

  // Of the span that starts at `slab`.
  __device__ void issue_scores(Scores& scores, SharedAddress keys, int slab = 0) const {
    using Factor = std::conditional_t<Shape::kFp8Scores, e4m3, Operand>;
    constexpr int kSteps = std::min(Shape::kScoreBytes / 32, kSpanSlabs * kStepsPerSlab);
    const int slab_bytes = context_.layout.rows * 128;
    const SharedAddress queries = context_.queries(queries_.stage()) + warp_ / 4 * kWarpgroupRows * 128;
    issue_shared_product<Factor, kSteps>(scores, queries + slab * slab_bytes, slab_bytes,
                                         keys + slab * Shape::kSlabBytes);
  }

  __device__ void add_later_spans(Scores& scores, SharedAddress keys) const {
    Scores span;
#pragma unroll 1
    for (int slab = kSpanSlabs; slab < Shape::kScoreSlabs; slab += kSpanSlabs) {
      issue_scores(span, keys, slab);
      finish_product(span);
#pragma unroll
      for (int i = 0; i < Shape::kKeys / 2; ++i) scores[i / 4][i % 4] += span[i / 4][i % 4];
    }
  }

  // Turns scores into weights in place, and gives the factors on what the rows have added up so far.
  template <class Tiles>
  __device__ void weigh(Scores& scores, Tiles& tiles, Softmax (&softmax)[2], float (&factors)[2]) const {
    tiles.to_logits(scores, &shared_.rules[row(0)]);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float largest[] = {scores[0][2 * i], scores[0][2 * i + 1]};
#pragma unroll
      for (int n = 2; n < Shape::kKeys / 4; ++n)
        largest[n % 2] = fmaxf(largest[n % 2], scores[n / 2][2 * i + n % 2]);
      factors[i] = softmax[i].raise(max_lanes<1, 4>(fmaxf(largest[0], largest[1])));
    }
#pragma unroll
    for (int i = 0; i < Shape::kKeys / 2; ++i)
      scores[i / 4][i % 4] = softmax[i % 4 / 2].weigh(scores[i / 4][i % 4]) * kWeightScale<Operand>;
  }

  __device__ static void pack_all(Weights& weights, const Scores& scores) {
#pragma unroll
    for (int i = 0; i < Shape::kKeys / 4; ++i)
      weights[i / 4][i % 4] = pack<Operand>(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);
  }

  __device__ static void rescale(Result& result, const float (&factors)[2]) {
    if (!__any_sync(kAllLanes, factors[0] != 1 || factors[1] != 1)) return;
#pragma unroll
    for (int i = 0; i < Shape::kColumns / 2; ++i)
      result.out[i / 4 / kN8][i / 4 % kN8][i % 4] *= factors[i % 4 / 2];
  }

  // Until the last tile, a lane sums only its own keys.
  __device__ static void sum_quads(Softmax (&softmax)[2]) {
#pragma unroll
    for (Softmax& row : softmax) row.sum = sum_lanes<1, 4>(row.sum);
  }

  __device__ static void issue_values(Result& result, Weights& weights, SharedAddress values) {
    issue_transposed_product<Operand>(result.out, weights, values);
  }

  __device__ static void finish_values(Result& result) {
    wgmma_wait<0>();
#pragma unroll
    for (int part = 0; part < kParts; ++part) fence_registers(result.out[part]);
  }

  __device__ void arrive_at_meeting() const { shared_.met[warp_ / 4].arrive(); }
  __device__ void wait_for_meeting() { shared_.met[warp_ / 4].wait(meeting_), meeting_ ^= 1; }

  __device__ bool takes_turns() const { return context_.layout.consumers > 1; }

  __device__ void wait_for_turn() {
    if (takes_turns()) shared_.turns[warp_ / 4].wait(turn_ ^ (warp_ < 4)), turn_ ^= 1;
  }

  __device__ void pass_turn() const {
    if (!takes_turns()) return;
    __syncwarp();
    if (lane_id() == 0) shared_.turns[warp_ < 4].arrive();
  }

  const MainloopContext<Shape> context_;
  MainloopShared<Shape>& shared_;
  Pipeline<Shape::kMaxStages> ready_, used_;
  Pipeline<2> queries_;
  Pipeline<1> values_;
  const int warp_;
  int meeting_ = 0, turn_ = 0;
};

}  // namespace decodeops::attention
