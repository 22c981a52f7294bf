// The many-rows mainloop: a warpgroup takes 64 query rows through tiles of keys, with wgmma.
// docs/attention-kernel.md has a drawing of what overlaps.
//
// A lane holds two rows. Element [n][2 * i + j] of a product is row quad_id() + 8 * i of its warp's 16, and
// column 8 * n + 2 * quad_lane() + j.
#pragma once

#include "attention/many_rows/context.cuh"

namespace decodeops::attention {

template <class Shape>
class Consumer : public QueryUser<Shape> {
  using Base = QueryUser<Shape>;
  using Base::context_, Base::shared_, Base::queries_, Base::warp_;
  using Operand = typename Shape::Operand;
  static constexpr int kN8 = std::min(Shape::kHeadSize / 8, 16);  // Of one wgmma
  static constexpr int kParts = Shape::kHeadSize / (8 * kN8);

 public:
  using Scores = float[Shape::kKeys / 8][4];

  // The rows' results, not yet normalised.
  struct Result {
    Softmax softmax[2];
    float out[kParts][kN8][4] = {};
  };

  using Base::Base;

  __device__ int first_row() const { return warp_ * kWarpRows; }  // The warp's, in the block
  __device__ int row(int i) const { return first_row() + quad_id() + 8 * i; }

  // One work item, of one tile at least. `tiles` has is_last(), next(), and to_logits(), which is called as
  // Logits is but knows where the tile starts and whether it is plain.
  //
  // A tile's softmax runs while the tensor cores add up the values of the tile before. Consumers also
  // take turns at issuing products, so that each one's softmax falls beside another's products.
  template <class Tiles>
  __device__ void attend(Tiles& tiles, Result& result) {
    // Three consumers and a widener leave no registers for two products at once.
    constexpr bool kOverlaps = Shape::kMaxRows <= 128 || !Shape::kHasWidener;
    const bool takes_turns = Shape::kMaxRows > 128 || context_.layout.consumers > 1;
    Scores scores;
    uint32_t weights[Shape::kKeys / 16][4];
    queries_.wait_until_full();
    issue_scores(scores, take_stage());
    wgmma_wait<0>();
#pragma unroll 1
    for (bool is_first = true;; is_first = false) {
      fence_registers(scores);
      used_.release();
      if (tiles.is_last()) queries_.release();
      float factors[] = {1, 1};
      weigh(scores, tiles, result.softmax, factors);
      fence_registers(scores);
      // The branch also keeps ptxas from moving the wait ahead of the softmax that it should overlap.
      if (!is_first) {
        finish_values(result);  // By all four warps at this one place, whatever their factors
        used_.release();
        if (__any_sync(kAllLanes, factors[0] != 1 || factors[1] != 1)) {
#pragma unroll
          for (int i = 0; i < Shape::kHeadSize / 2; ++i)
            result.out[i / 4 / kN8][i / 4 % kN8][i % 4] *= factors[i % 4 / 2];
        }
      }
      finish_values(result);
#pragma unroll
      for (int i = 0; i < Shape::kKeys / 4; ++i)
        weights[i / 4][i % 4] = pack<Operand>(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);
      if (tiles.is_last()) break;

      tiles.next();
      const SharedAddress keys = take_stage(), values = kOverlaps ? 0 : take_stage();
      if (takes_turns) shared_.turns[warp_ / 4].wait(turn_ ^ (warp_ < 4)), turn_ ^= 1;
      if (kOverlaps) issue_scores(scores, keys);
      issue_transposed_product<Operand>(result.out, weights, kOverlaps ? take_stage() : values);
      if (!kOverlaps) finish_values(result), issue_scores(scores, keys);
      if (takes_turns) __syncwarp();
      if (takes_turns && lane_id() == 0)
        shared_.turns[warp_ / 4 + 1 < context_.layout.consumers ? warp_ / 4 + 1 : 0].arrive();
      wgmma_wait<kOverlaps>();
    }
    issue_transposed_product<Operand>(result.out, weights, take_stage());
    for (Softmax& row : result.softmax) row.sum = sum_lanes<1, 4>(row.sum);  // So far, of a lane's own keys
    finish_values(result);
    used_.release();
  }

 private:
  __device__ SharedAddress take_stage() {
    const SharedAddress stage = context_.stage(ready_.stage());
    (Shape::kHasWidener ? shared_.prepared[ready_.stage()] : ready_.full()).wait(ready_.phase());
    if (!Shape::kHasWidener) fence_async_proxy();
    ready_.advance();
    return stage;
  }

  __device__ void issue_scores(Scores& scores, SharedAddress keys) const {
    static_assert(Shape::kSpans == 1);
    const SharedAddress queries = context_.queries(queries_.stage()) + warp_ / 4 * kWarpgroupRows * 128;
    issue_shared_product<typename Shape::ScoreOperand, Shape::kScoreBytes / 32>(
        scores, queries, context_.layout.rows * 128, keys);
  }

  // Turns scores into weights in place, and gives the factors on what the rows have added up so far.
  template <class Tiles>
  __device__ void weigh(Scores& scores, Tiles& tiles, Softmax (&softmax)[2], float (&factors)[2]) const {
    const RowRules* rules = &shared_.rules[row(0)];
    tiles.to_logits(
        scores, [&](int i) -> const RowRules& { return rules[i % 4 / 2 * 8]; }, 2 * quad_lane(),
        [](int i) { return i / 4 * 8 + i % 2; });
    float4 most = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
#pragma unroll
    for (const float (&x)[4] : scores)
      most = {fmaxf(most.x, x[0]), fmaxf(most.y, x[1]), fmaxf(most.z, x[2]), fmaxf(most.w, x[3])};
    const float largest[] = {fmaxf(most.x, most.y), fmaxf(most.z, most.w)};
    if (__any_sync(kAllLanes, softmax[0].is_passed_by(largest[0]) | softmax[1].is_passed_by(largest[1])))
      for (int i = 0; i < 2; ++i) factors[i] = softmax[i].raise(max_lanes<1, 4>(largest[i]));
#pragma unroll
    for (int i = 0; i < Shape::kKeys / 2; ++i)
      scores[i / 4][i % 4] = softmax[i % 4 / 2].weigh(scores[i / 4][i % 4]);
  }

  __device__ static void finish_values(Result& result) {
    wgmma_wait<0>();
#pragma unroll
    for (int part = 0; part < kParts; ++part) fence_registers(result.out[part]);
  }

  Pipeline<Shape::kMaxStages> ready_ = {shared_.tiles, context_.layout.stages}, used_ = ready_;
  int turn_ = 0;
};

}  // namespace decodeops::attention
