// How a sum becomes an output.
#pragma once

#include "gemv/call.cuh"

namespace decodeops::gemv {

struct alignas(8) Affine {
  float scale, bias;

  __device__ float operator()(float sum) const { return fmaf(sum, scale, bias); }
};

// An output column's alpha and bias, on their way from memory.
struct PendingAffine {
  float alpha = 1;
  PendingFloat bias;

  __device__ void fetch(const Problem& p, int batch, int n) {
    if (p.alpha.data) alpha = element_at(p.alpha, batch, n);
    bias = {p.bias, n, batch * p.bias_batch_stride};
  }

  __device__ Affine get(const Problem& p, float output_scale) const {
    return {alpha * output_scale, bias.get(p.bias, 0)};
  }
};

__device__ inline int64_t output_index(const Call& call, int batch, int m, int n) {
  return (int64_t{batch} * call.out_rows + m) * call.n + n;
}

__device__ inline float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// Adds load(0) to load(count - 1) in order, with kAtOnce of them in flight.
template <int kAtOnce, class Load>
__device__ inline void add_each(float4& sum, int count, Load load) {
#pragma unroll 1
  for (int first = 0; first < count; first += kAtOnce) {
    float4 parts[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i < count) parts[i] = load(first + i);
    }
    for (const float4& part : parts) sum = sum + part;
  }
}

}  // namespace decodeops::gemv
