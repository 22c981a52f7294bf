// Floats as unsigned integers in the same order, which one instruction can reduce across a warp.
#pragma once

#include "device/math.cuh"

namespace decodeops {

// Neighbouring floats have neighbouring keys, both zeros share one, and no number's key is 0.
__device__ inline uint32_t key_of(float value) {
  const auto bits = bits_as<uint32_t>(value);
  return bits >> 31 ? -bits : bits | 1u << 31;
}

// As in torch.argmax, NaN beats every number.
__device__ inline uint32_t key_of_any(float value) { return value != value ? ~0u : key_of(value); }

__device__ inline float value_of_key(uint32_t key) {
  return bits_as<float>(key >> 31 ? key ^ 1u << 31 : -key);
}

}  // namespace decodeops
