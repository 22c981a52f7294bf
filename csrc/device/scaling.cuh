// What finding a scale takes, in any format.
#pragma once

#include "device/memory.cuh"

namespace decodeops {

// As bits, to be compared as integers, among which NaN is the largest of all.
__device__ inline uint32_t largest_magnitude(const Octet& values) {
  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) largest = max(largest, bits_as<uint32_t>(fabsf(values[i])));
  return largest;
}

// For a divisor of a few significant bits. One correction of the estimate then rounds as the true quotient
// does, at a third of the cost of a division. Infinity gives NaN.
__device__ inline float divide(float value, float divisor, float reciprocal) {
  const float estimate = value * reciprocal;
  return fmaf(fmaf(-estimate, divisor, value), reciprocal, estimate);
}

}  // namespace decodeops
