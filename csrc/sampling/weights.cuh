// What a row's values mean: each token's weight beside the best one's, at the row's temperature.
#pragma once

#include "sampling/rank.cuh"

namespace decodeops::sampling {

// Tokens below this rank have probability 0.
__device__ inline Rank lowest_possible(bool are_probs) {
  return floor_of(are_probs ? FLT_TRUE_MIN : -FLT_MAX);
}

// Whether a row with this best token has no NaN, no +inf, and some token that is possible.
__device__ inline bool has_distribution(Rank best, bool are_probs) {
  return best >= lowest_possible(are_probs) && best < floor_of(INFINITY);
}

class Weights {
 public:
  __device__ Weights(float best, float temperature, bool are_probs)
      : are_probs_(are_probs), best_(best), temperature_(temperature) {
    best_level_ = level(best);
    scale_ = __fdividef(are_probs ? 1 : kLog2E, temperature);
  }

  __device__ bool are_probs() const { return are_probs_; }

  // From 0 down. A product that is never fused gives the same bits wherever it is inlined.
  __device__ float log2_weight(float value) const {
    const float exponent = __fmul_rn(level(value) - best_level_, scale_);
    return are_probs_ ? fminf(exponent, 0) : exponent;  // The hardware's logarithm need not be monotonic
  }

  // Plain probabilities are only scaled by a power of two, so that their sums are exact where they can be.
  __device__ float weight(float value) const {
    if (are_plain_probs()) return value * power_of_two(254 - min(exponent_field(best_), 253));
    return fast_exp2(log2_weight(value));
  }

  // Calls visit(i, the weight of values[i] beside the best one's). Impossible tokens get 0.
  template <int kCount, class Visit>
  __device__ void weigh(const float (&values)[kCount], Visit visit) const {
    if (are_plain_probs()) {
      const float inverse = __fdividef(1, weight(best_));
#pragma unroll
      for (int i = 0; i < kCount; ++i) visit(i, __saturatef(weight(values[i]) * inverse));
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        visit(i, fast_exp2(log2_weight(are_probs_ ? fmaxf(values[i], 0) : values[i])));
    }
  }

  // The weight() that weigh() counts as 1.
  __device__ float of_best() const { return are_plain_probs() ? weight(best_) : 1; }

  // Weights are below 4 and a row has at most 2^24, so no sum overflows.
  static constexpr float kUnitMass = 0x1p36f;
  __device__ unsigned long long mass(float value) const { return __float2ull_rn(weight(value) * kUnitMass); }

  // A bound on the error of a log2_weight that is taken in two steps, by way of its tile's best token.
  // Of probabilities, it is mostly that of the logarithm.
  __device__ float tolerance() const { return 0x1p-15f + (are_probs_ ? 0x1p-14f * scale_ : 0); }

  // A bound on the relative error of a sum of such weights, in floats. Plain probabilities take no logarithm.
  __device__ float sum_tolerance() const {
    return are_plain_probs() ? 0x1p-17f : fast_exp2(3 * tolerance()) - 1;
  }

  // The least value whose weight is `ratio` times the best one's, for a ratio above 0 and up to 1.
  __device__ float value_at(float ratio) const {
    if (are_plain_probs()) return best_ * ratio;
    const float drop = -temperature_ * log2f(ratio);
    return are_probs_ ? best_ * exp2f(-drop) : __fsub_ru(best_, drop * kLn2);
  }

 private:
  __device__ bool are_plain_probs() const { return are_probs_ && temperature_ == 1; }
  __device__ float level(float value) const { return are_probs_ ? __log2f(value) : value; }

  bool are_probs_;
  float best_, temperature_, best_level_, scale_;
};

}  // namespace decodeops::sampling
