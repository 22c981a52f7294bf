// Activation functions.
#pragma once

#include "device/math.cuh"

namespace decodeops {

// x / (1 + 2^(slope * x))
__device__ inline float times_logistic(float x, float slope) {
  return __fdividef(x, 1 + fast_exp2(slope * x));
}

__device__ inline float silu(float x) { return times_logistic(x, -kLog2E); }

// Formula 7.1.26 of Abramowitz and Stegun, within 1e-7. At twice its cost, erff would leave the kernel
// short of instructions rather than of bandwidth.
__device__ inline float normal_cdf(float x) {
  const float t = __fdividef(1, fmaf(fabsf(x), 0.3275911f * 0.70710678f, 1));
  const float series =
      t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  const float tail = series * fast_exp2(fmaf(x * x, -0.5f * kLog2E, -1));
  return x < 0 ? tail : 1 - tail;
}

__device__ inline float gelu(float x) { return x * normal_cdf(x); }

// (1 + tanh(u)) / 2 is the logistic function of 2u.
__device__ inline float gelu_tanh(float x) {
  constexpr float kCubicSlope = -2 * 0.79788456f * kLog2E;
  return times_logistic(x, fmaf(x * x, 0.044715f * kCubicSlope, kCubicSlope));
}

}  // namespace decodeops
