// The activations and gates of the products.
#pragma once

#include "device/activations.cuh"
#include "gemv/kernels.h"

namespace decodeops::gemv {

// One branch for all of the values.
template <int kCount>
__device__ inline void activate(Activation activation, float (&values)[kCount]) {
  if (activation == Activation::silu || activation == Activation::swiglu_oai) {
    const float slope = activation == Activation::silu ? -kLog2E : -1.702f * kLog2E;
    for (float& x : values) x = times_logistic(x, slope);
  } else if (activation == Activation::gelu_tanh) {
    for (float& x : values) x = gelu_tanh(x);
  } else if (activation == Activation::gelu) {
    for (float& x : values) x = gelu(x);
  } else {
    for (float& x : values) x = x < 0 ? 0 : __fmul_rn(x, x);
  }
}

// What an activated gate is multiplied by.
__device__ inline float up_factor(Activation activation, float up) {
  return up + (activation == Activation::swiglu_oai ? 1.0f : -0.0f);
}

}  // namespace decodeops::gemv
