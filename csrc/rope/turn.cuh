// Normalising and turning the eight pairs that a thread holds, as two octets of one head.
#pragma once

#include "device/pending_octet.cuh"
#include "device/warp.cuh"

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

// RMSNorm of a head that 2^lane_bits neighbouring lanes hold. By a whole warp.
__device__ inline void normalize(Values& x, const PendingOctet (&weights)[2], DType dtype, int head_size,
                                 int lane_bits, float eps) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 16; ++i) squares = fmaf(x[i / 8][i % 8], x[i / 8][i % 8], squares);
#pragma unroll 1
  for (int bit = 0; bit < lane_bits; ++bit) squares += __shfl_xor_sync(kAllLanes, squares, 1 << bit);
  const float scale = rsqrtf(__fdividef(squares, head_size) + eps);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const Octet weight = weights[i].get(dtype);
#pragma unroll
    for (int j = 0; j < 8; ++j) x[i][j] = x[i][j] * scale * weight[j];
  }
}

}  // namespace decodeops::rope
