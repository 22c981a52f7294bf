// Turning the eight pairs that a thread holds, as two octets of one head.
#pragma once

#include "device/memory.cuh"

namespace decodeops::rope {

using Values = Octet[2];

// Spelled out, so that every kernel rounds alike.
__device__ inline float turned(float value, float partner, float cos, float sin) {
  return fmaf(value, cos, __fmul_rn(partner, sin));
}

__device__ inline void turn_pair(float& a, float& b, float cos, float sin) {
  const float first = turned(a, -b, cos, sin);
  b = turned(b, a, cos, sin);
  a = first;
}

__device__ inline void turn_octets(Values& x, const Octet& cos, const Octet& sin, bool interleaved) {
  if (interleaved) {
#pragma unroll
    for (int i = 0; i < 8; ++i) turn_pair(x[i / 4][i % 4 * 2], x[i / 4][i % 4 * 2 + 1], cos[i], sin[i]);
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) turn_pair(x[0][i], x[1][i], cos[i], sin[i]);
  }
}

}  // namespace decodeops::rope
