// The scales of the microscaling formats.
#pragma once

#include "device/math.cuh"

namespace decodeops {

// E8M0 is an fp32 exponent, but for its ends: 0 is 2^-127, and 255 is NaN.
__device__ inline float from_e8m0(uint32_t byte) {
  const float power = bits_as<float>(max(byte << 23, 1u << 22));
  return fmaf(power, 0, power);
}

}  // namespace decodeops
