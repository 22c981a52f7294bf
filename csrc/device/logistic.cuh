// The activations that multiply x by a logistic function.
#pragma once

#include "device/math.cuh"

namespace decodeops {

// x / (1 + 2^(slope * x))
__device__ inline float times_logistic(float x, float slope) {
  return __fdividef(x, 1 + fast_exp2(slope * x));
}

__device__ inline float silu(float x) { return times_logistic(x, -kLog2E); }

}  // namespace decodeops
