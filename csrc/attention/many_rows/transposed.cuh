// The many-rows mainloop's transposed products, for up to 64 query rows: scores^T = K q^T and
// out^T = V^T weights^T. The query rows are wgmma's free dimension, so 16 are not padded to 64, and the cache
// is its A operand, so FP8 is widened in registers. One warpgroup weighs a tile's keys, while one or two
// others add up the values of the tile before. docs/attention-kernel.md has a drawing.
//
// Element [n8][2 * i + j] of a product belongs to query row lane_row(2 * n8 + j).
#pragma once

#include "attention/many_rows/context.cuh"

namespace decodeops::attention {

__device__ inline int lane_row(int i) { return i / 2 * kN8Rows + 2 * quad_lane() + i % 2; }

// Each warp scores 16 of every 64 keys, and all four keep the same reference for a row.
template <class Shape>
class QkConsumer : public QueryUser<Shape> {
  static constexpr int kRows = Shape::kMaxRows, kN8s = kRows / kN8Rows, kLaneRows = 2 * kN8s;
  static constexpr int kBlocks = Shape::kKeys / 64, kSpans = Shape::kSpans;
  using Base = QueryUser<Shape>;
  using Base::context_, Base::shared_, Base::queries_, Base::warp_, Base::meet;
  using BlockScores = float[kN8s][4];
  using Scores = float[kBlocks * kN8s][4];
  using LaneRows = Softmax[kLaneRows];

 public:
  using Base::Base, Base::own_row, Base::owns_row;

  // One work item, with `tiles` as for Consumer::attend. close(softmax) gives own_row()'s Target.
  template <class Tiles, class Close>
  __device__ void attend(Tiles& tiles, Close close) {
    Softmax own;
    LaneRows rows;  // Their sums are over the lane's own keys
    if (owns_row()) shared_.references[own_row()] = own.reference;
    queries_.wait_until_full();
    fence_async_proxy();
    meet();
#pragma unroll 1
    for (bool is_last = false; !is_last; tiles.next(), tiles_.advance()) {
      const SharedAddress stage = context_.stage(tiles_.stage());
      Scores logits;
      score(logits, stage + !Shape::kIsLatent * Shape::kValueBytes);
      if ((is_last = tiles.is_last())) queries_.release();
      tiles.to_logits(
          logits, [&](int i) -> const RowRules& { return shared_.rules[lane_row(i / 4 % kN8s * 2 + i % 2)]; },
          warp_ * 16 + quad_id(), [](int i) { return i / 4 / kN8s * 64 + i % 4 / 2 * 8; });
      if constexpr (Shape::kIsSparse) hide_absent_keys(logits);
      if (any_passes(logits, rows)) raise_references(logits, own, rows);
      store_weights(logits, rows, stage + Shape::kValueBytes);
      shared_.prepared[tiles_.stage()].arrive();
    }
    const float4 by_warp = gather([&](int i) { return sum_lanes<4>(rows[i].sum); });
    own.sum = (by_warp.x + by_warp.y) + (by_warp.z + by_warp.w);
    results_.produce([&](int, Barrier& full) {
      const Target target = close(own);
      if (owns_row()) shared_.targets[own_row()] = target;
      full.arrive();
    });
  }

 private:
  // A score's spans are added in the same order however many run at once.
  __device__ void score(Scores& scores, SharedAddress keys) const {
    constexpr int kAtOnce = std::clamp((Shape::kLandsBySpans ? 128 : 64) / kRows, 1, std::max(kSpans - 1, 1));
    auto& blocks = reinterpret_cast<BlockScores(&)[kBlocks]>(scores);
    wait_for_span(0);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) issue_span(blocks[block], keys + block * 64 * 128, 0);
    if (kSpans == 1) finish_product(scores);
    static_assert(kSpans == 1 || (kBlocks == 1 && (kSpans - 1) % kAtOnce == 0));
#pragma unroll
    for (int first = 1; first < kSpans; first += kAtOnce) {
      BlockScores spans[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (Shape::kLandsBySpans) wait_for_span(first + i);
        issue_span(spans[i], keys, (first + i) * Shape::kSpanSlabs);
      }
#pragma unroll
      for (BlockScores& span : spans) {
        &span == &spans[kAtOnce - 1] ? finish_product(span) : wgmma_wait<1>();
        fence_registers(scores), fence_registers(span);
#pragma unroll
        for (int i = 0; i < 4 * kN8s; ++i) scores[i / 4][i % 4] += span[i / 4][i % 4];
      }
    }
  }

  __device__ void wait_for_span(int span) const {
    (Shape::kLandsBySpans && span < 2 ? shared_.span_landed[tiles_.stage()][span] : tiles_.full())
        .wait(tiles_.phase());
    if (!Shape::kWidensKeys) fence_async_proxy();
  }

  // From the queries' slab `first` on.
  __device__ void issue_span(BlockScores& scores, SharedAddress keys, int first) const {
    const SharedAddress queries = context_.queries(queries_.stage()) + first * kRows * 128;
    if constexpr (!Shape::kWidensKeys) {
      issue_shared_product<typename Shape::ScoreOperand, Shape::kSpanSlabs * kStepsPerSlab>(
          scores, keys + first * Shape::kSlabBytes, Shape::kSlabBytes, queries);
    } else {
      const SharedAddress own_keys = keys + warp_ * 16 * 128 + Slab::operand_offset();
      constexpr int kBatch = kRows <= 32 ? 4 : 2;  // One is widened while the one before is multiplied
#pragma unroll
      for (int i = 0; i < Shape::kSpanSlabs * kStepsPerSlab; i += kBatch) {
        const int step = first * kStepsPerSlab + i;  // A slab of FP8 keys has twice the steps
        uint32_t steps[kBatch][4];
#pragma unroll
        for (int j = 0; j < kBatch; j += 2)
          Shape::Fp8Operands::load_keys(steps[j], steps[j + 1], own_keys + step / 8 * Shape::kSlabBytes,
                                        step % 8 + j);
        i == 0 ? issue_product<half>(scores, steps, queries, 0)
               : issue_product<half, true>(scores, steps, queries, i);
        wgmma_wait<1>();
      }
    }
  }

  __device__ void hide_absent_keys(Scores& logits) const {
    const uint32_t* is_present = shared_.is_present[tiles_.stage()] + warp_ * 16 + quad_id();
#pragma unroll
    for (int i = 0; i < 4 * kN8s; ++i)
      if (!is_present[i % 4 / 2 * 8]) logits[i / 4][i % 4] = -INFINITY;
  }

  // Of the lane's i-th row.
  __device__ static float largest(const Scores& logits, int i) {
    float largest = logits[i / 2][i % 2];
#pragma unroll
    for (int k = 1; k < 2 * kBlocks; ++k)
      largest = fmaxf(largest, logits[k / 2 * kN8s + i / 2][k % 2 * 2 + i % 2]);
    return largest;
  }

  // After this, no warp reads the stage's K.
  __device__ bool any_passes(const Scores& logits, LaneRows& rows) const {
    bool passes = false;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      rows[i].reference = shared_.references[lane_row(i)];  // Not kept, to spare registers
      passes |= rows[i].is_passed_by(largest(logits, i));
    }
    passes = __any_sync(kAllLanes, passes);
    if (lane_id() == 0) shared_.raises[tiles_.stage()][warp_] = passes;
    meet();
    return uniform(at<int>(shared_.raises[tiles_.stage()]));
  }

  __device__ void raise_references(const Scores& logits, Softmax& own, LaneRows& rows) const {
    float* const factors = shared_.factors[tiles_.stage()];
    const float4 by_warp = gather([&](int i) { return max_lanes<4>(largest(logits, i)); });
    if (owns_row()) {
      factors[own_row()] = own.raise(fmaxf(fmaxf(by_warp.x, by_warp.y), fmaxf(by_warp.z, by_warp.w)));
      shared_.references[own_row()] = own.reference;
    }
    meet();
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i)
      rows[i] = {shared_.references[lane_row(i)], __fmul_rn(rows[i].sum, factors[lane_row(i)])};
  }

  // Hands each warp's value of each row to the row's owner.
  template <class ValueOf>
  __device__ float4 gather(ValueOf value_of) const {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const float value = value_of(i);
      if (quad_id() == 0) (&shared_.by_warp[lane_row(i)].x)[warp_] = value;
    }
    meet();
    return shared_.by_warp[own_row()];
  }

  // In the place of K's first slab, with a row for each key.
  __device__ void store_weights(const Scores& logits, LaneRows& rows, SharedAddress slab) const {
    slab += Slab::offset(warp_ * 16 + quad_id(), 0) + 4 * quad_lane();
#pragma unroll
    for (int i = 0; i < 2 * kBlocks * kN8s; ++i) {
      const int block = i / 2 / kN8s, n8 = i / 2 % kN8s;
      const auto weigh = [&](int j) { return rows[2 * n8 + j].weigh(logits[i / 2][i % 2 * 2 + j]); };
      store_shared(Slab::skip_chunks(slab, n8) + (block * 64 + i % 2 * 8) * 128,
                   pack<typename Shape::Operand>(weigh(0), weigh(1)));
    }
    fence_async_proxy();
  }

  Pipeline<Shape::kMaxStages> tiles_ = {shared_.tiles, context_.layout.stages};
  Pipeline<1> results_ = {shared_.results, 1};
};

// Each warp has blocks of 16 columns: neighbouring ones of FP8 values, or else one in each of its
// warpgroup's slabs. 64 rows fill an A operand, so there 16-bit values go as B, which halves shared loads.
template <class Shape>
class PvConsumer {
  static constexpr int kN8s = Shape::kMaxRows / kN8Rows;
  static constexpr int kColumns = Shape::kHeadSize / Shape::kPvConsumers / 4, kBlocks = kColumns / 16;
  static constexpr bool kWidens = Shape::kCacheBytes == 1;
  static constexpr bool kIsUpright = Shape::kMaxRows == kWarpgroupRows && !kWidens;
  using Sums = std::conditional_t<kIsUpright, float[kBlocks / 2][16][4], float[kBlocks][1][kN8s][4]>;

 public:
  // `warp` counts the warps of all PV consumers.
  __device__ PvConsumer(const MainloopContext<Shape>& context, int warp)
      : context_(context), first_column_(warp * kColumns - !kWidens * warp % 4 * (kColumns - 16)) {}

  // One work item. Its rows go where the QK consumer says, up to `columns`, in the type that with_type()
  // passes on.
  template <class Tiles, class WithType>
  __device__ void attend(Tiles tiles, int columns, WithType with_type) {
    Sums out = {};
#pragma unroll 1
    for (bool is_last = false; !is_last; is_last = tiles.is_last(), tiles.next()) {
      const SharedAddress stage = context_.stage(tiles_.stage());
      shared_.prepared[tiles_.stage()].wait(tiles_.phase());
      if (uniform(at<int>(shared_.raises[tiles_.stage()]))) rescale(out, shared_.factors[tiles_.stage()]);
      add(out, stage, stage + Shape::kValueBytes);
      tiles_.release_by_lanes();
    }
    results_.wait_until_full();
    with_type([&](auto element) { store<decltype(element)>(out, columns); });
    results_.release_by_lanes();
  }

 private:
  __device__ int upright_row(int i) const { return first_column_ % 64 + quad_id() + 8 * i; }

  __device__ void rescale(Sums& out, const float* factors) const {
#pragma unroll
    for (int i = 0; i < kBlocks * kN8s * 4; ++i)
      reinterpret_cast<float*>(out)[i] *=
          factors[kIsUpright ? upright_row(i / 2 % 2) : lane_row(i / 4 % kN8s * 2 + i % 2)];
  }

  __device__ void add(Sums& out, SharedAddress values, SharedAddress weights) const {
    const int byte = first_column_ * Shape::kCacheBytes;
    values += byte / 128 * Shape::kSlabBytes;
    if constexpr (kWidens) {
      add_fp8(out, values + (Slab::transposed_operand_offset() ^ byte % 128), weights);
    } else if constexpr (kIsUpright) {
      const uint64_t a = slab_descriptor(weights), b = slab_descriptor(values, Shape::kSlabBytes);
      for (auto& part : out) fence_registers(part);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i)
        shared_wgmma<typename Shape::Operand, true, true>(out[i / 4], a + i % 4 * 128,
                                                          b + i % 4 * 128 + i / 4 * 1024);
      wgmma_commit();
    } else {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        issue_shared_transposed_product<typename Shape::Operand, Shape::kKeys / 16>(
            out[block], values + block * Shape::kSlabBytes, weights);
    }
#pragma unroll
    for (auto& block : out) finish_product(reinterpret_cast<float (&)[sizeof(block) / 16][4]>(block));
  }

  // A batch of operands is widened while the one before is multiplied.
  __device__ static void add_fp8(Sums& out, SharedAddress values, SharedAddress weights) {
    constexpr int kBatch = kBlocks * kN8s < 32 ? 2 : 1, kStepBytes = 16 * 128;
#pragma unroll
    for (int first = 0; first < Shape::kKeys / 16; first += kBatch) {
#pragma unroll
      for (int block = 0; block < kBlocks; block += 2) {
        uint32_t even[kBatch][4], odd[kBatch][4];
#pragma unroll
        for (int i = 0; i < kBatch; ++i)
          Shape::Fp8Operands::load_values(even[i], odd[i], values + (first + i) * kStepBytes, block);
        issue_transposed_product<half>(out[block], even, weights + first * kStepBytes);
        issue_transposed_product<half>(out[block + 1], odd, weights + first * kStepBytes);
        wgmma_wait<2>();
      }
    }
  }

  template <class T>
  __device__ void store(const float (&out)[kBlocks / 2][16][4], int columns) const {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      store_row<T>(out, i, shared_.targets[upright_row(i)], columns, first_column_ / 64 * 64);
  }

  template <class T>
  __device__ void store(const float (&out)[kBlocks][1][kN8s][4], int columns) const {
    // A lane has two neighbouring columns of FP8 values. Others are 8 apart, until lanes swap one.
    const int first = first_column_ + (kWidens ? 2 * quad_id() : quad_id() + quad_id() % 2 * 7);
#pragma unroll
    for (int i = 0; i < 2 * kN8s; ++i) {
      const Target target = shared_.targets[lane_row(i)];
      T* const to = pinned(reinterpret_cast<T*>(target.row)) + first;
#pragma unroll
      for (int block = 0, column = 0; block < kBlocks; ++block, column += kWidens ? 16 : 64) {
        float low = out[block][0][i / 2][i % 2], high = out[block][0][i / 2][2 + i % 2];
        if (!kWidens) swap_with_lane(low, high, 4);
        low = __fmul_rn(low, target.factor), high = __fmul_rn(high, target.factor);
        if (!target.row || (!Shape::kIsLatent && first + column >= columns)) continue;
        if constexpr (sizeof(T) == 4) at<float2>(to + column) = {low, high};
        if constexpr (sizeof(T) == 2) at<uint32_t>(to + column) = pack<T>(low, high);
      }
    }
  }

  const MainloopContext<Shape> context_;
  MainloopShared<Shape>& shared_ = context_.shared;
  Pipeline<Shape::kMaxStages> tiles_ = {shared_.tiles, context_.layout.stages};
  Pipeline<1> results_ = {shared_.results, 1};
  const int first_column_;
};

}  // namespace decodeops::attention
