// The softmax of every attention kernel: how scores become logits, and the state of a row.
//
// Logits are in base 2. The intrinsics forbid the compiler to fuse differently in different kernels, which
// batch invariance relies on.
#pragma once

#include "attention/kernels.h"
#include "device/memory.cuh"
#include "device/warp.cuh"

namespace decodeops::attention {

// A new reference gives the largest logit a weight of 2^kLift, so that small weights stay in fp16's range.
constexpr int kLift = 6, kHeadroom = 14;

// The online softmax of one row, whose weights are 2^(logit - reference). The reference rises only when a
// logit passes it by the headroom, which is rare after the first keys, so accumulators are seldom rescaled.
// It starts finite, which keeps the difference of two empty states free of NaN.
struct alignas(8) Softmax {
  float reference = -FLT_MAX;
  float sum = 0;

  __device__ bool is_passed_by(float logit) const { return logit - reference > kHeadroom; }

  // These two return the factor on all that has been weighed so far.
  __device__ float raise(float largest) {
    return move_to(is_passed_by(largest) ? largest - kLift : reference);
  }

  __device__ float move_to(float higher) {
    const float factor = fast_exp2(reference - higher);
    *this = {higher, __fmul_rn(sum, factor)};
    return factor;
  }

  __device__ float weigh(float logit) {
    const float weight = fast_exp2(logit - reference);
    sum = __fadd_rn(sum, weight);
    return weight;
  }

  // Adds the sink, or -inf for none. Returns the factor that takes the accumulators to the output.
  __device__ float close(float v_scale, float sink) {
    const float kept = move_to(fmaxf(reference, sink));
    weigh(sink);
    return sum == 0 ? 0 : __fmul_rn(kept, __fdividef(v_scale, sum));
  }

  __device__ float log_sum(bool in_base2) const {
    const float lse = __fadd_rn(reference, __log2f(sum));
    return in_base2 ? lse : lse * kLn2;
  }
};

// What a query head adds to attention.
struct alignas(16) HeadTerms {
  float scale = 0;  // From a score to a logit
  float slope = 0;  // ALiBi
  float v_scale = 1, sink = -INFINITY;
};

// One query row: its head, and the keys that it sees.
struct RowRules : HeadTerms {
  int first_key = 0;
  uint32_t key_count = 0;
  int position = 0;

  // Under a tree mask, bit j says whether it sees its request's j-th new key. Those that it sees take
  // consecutive positions. Byte i of `earlier_bits` counts the bits in the words before word i.
  uint32_t earlier_bits = 0;
  uint32_t tree[kMaxTreeTokens / 32] = {};

  __device__ void see(int first, int end) { first_key = first, key_count = max(end - first, 0); }
};

// Turns a warp's MMA fragments of scores into logits: the scale, the soft cap, ALiBi and the masks.
struct Logits {
  static constexpr int kNoTree = kMaxLength + kMaxLength / 2;

  float cap;  // 0 for none
  bool has_slopes;
  int first_tree_key = kNoTree;
  bool shares_scale = false;  // Among all rows, which saves loading it for each
  bool is_simple = cap == 0 && !has_slopes;

  // scores[i / 4][i % 4] is that of row_of(i) and key `origin + offset_of(i)`. In a plain tile every row sees
  // every key. Under a tree mask, the last of every 16 scores has their highest key.
  template <int kCount, class RowOf, class OffsetOf>
  __device__ void operator()(float (&scores)[kCount][4], bool is_plain, RowOf row_of, int origin,
                             OffsetOf offset_of) const {
    constexpr int kAll = 4 * kCount, kGroup = kAll < 16 ? kAll : 16;
    const auto for_each = [&](int first, int count, auto map) {
#pragma unroll
      for (int i = first; i < first + count; ++i)
        scores[i / 4][i % 4] = map(scores[i / 4][i % 4], row_of(i), i);
    };
    for_each(0, kAll, [&](float score, const RowRules& row, int) {
      return __fmul_rn(score, (shares_scale ? row_of(0) : row).scale);
    });
    if (is_plain && is_simple) return;
    __syncwarp();  // Or the rules of all passes would be loaded at the start, and fill the registers
    if (cap > 0) {
      const float inverse = __fdividef(1, cap);
      for_each(0, kAll,
               [&](float logit, const RowRules&, int) { return __fmul_rn(cap, tanhf(logit * inverse)); });
    }
    // One pass after another, each with its own pinned origin. Nested passes make ptxas copy all the scores.
    const int first_j = origin - first_tree_key;
    if (has_slopes) {
      for_each(0, kAll, [&](float logit, const RowRules& row, int i) {
        return offset_of(i) < -first_j ? biased(logit, row, pinned(row.position - origin) - offset_of(i))
                                       : logit;
      });
    }
    if (!is_plain) {
      __syncwarp();
      for_each(0, kAll, [&](float logit, const RowRules& row, int i) {
        return pinned(origin - row.first_key) + offset_of(i) < row.key_count ? logit : -INFINITY;
      });
    }
    if (first_tree_key == kNoTree) return;
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kAll; first += kGroup) {
      if (first_j + offset_of(first + kGroup - 1) < 0) continue;
      const int j = pinned(first_j);
      for_each(first, kGroup, [&](float logit, const RowRules& row, int i) {
        return in_tree(logit, row, j + offset_of(i));
      });
    }
  }

 private:
  __device__ static float biased(float logit, const RowRules& row, int distance) {
    return fmaf(-row.slope, fabsf(static_cast<float>(distance)), logit);
  }

  // For the j-th new key, or if j is negative for one before them.
  __device__ float in_tree(float logit, const RowRules& row, int j) const {
    const uint32_t word = j >> 5 & 3, up_to_key = row.tree[word] << (~j & 31);
    const int place = (row.earlier_bits >> 8 * word & 0xFF) + __popc(up_to_key) - 1;
    const float if_seen = biased(logit, row, row.position - first_tree_key - place);
    return j < 0 ? logit : up_to_key >> 31 ? if_seen : -INFINITY;
  }
};

// FP8 widens cheaply only to fp16, so a bf16 query joins it there. A power of two brings a row's largest
// value to the top of fp16's range, which keeps every value within 2^-31 of it exact.
// Each lane brings its octets of the row. Returns the factor on the row's scores.
template <int kLanesPerRow, int kOctets>
__device__ float fit_to_fp16(uint4 (&octets)[kOctets]) {
  uint32_t largest = 0;  // Without the sign, so that its top byte is the exponent
#pragma unroll
  for (const uint4& pairs : octets)
    for (const uint32_t pair : {pairs.x, pairs.y, pairs.z, pairs.w})
      largest = max(largest, max(pair << 1, pair << 17));
  const int excess = max(int(max_lanes<1, kLanesPerRow>(largest) >> 24) - (127 + 15), -126);
#pragma unroll
  for (uint4& pairs : octets) {
    Octet scaled = unpack_octet(pairs, DType::bf16);
    for (float& value : scaled.value) value *= power_of_two(127 - excess);
    pairs = pack_octet(scaled, DType::f16);
  }
  return power_of_two(127 + excess);
}

}  // namespace decodeops::attention
