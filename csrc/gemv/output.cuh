// How sums become outputs.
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

  __device__ Affine get(const Call& call) const {
    return {alpha * call.output_scale, bias.get(call.bias, 0)};
  }
};

struct alignas(16) FourAffines {
  Affine of[4];
};

// Four neighbouring outputs of one row of x.
struct FourSums {
  float4 sums = {0, 0, 0, 0};

  // Adds `count` vectors, `pitch` bytes apart, from the shared memory of each block that shares K.
  __device__ void gather(const Call& call, SharedAddress first, int count, int pitch) {
    if (call.splits == 1)
      return add_each(count, [&](int i) { return load_shared<float4>(first + i * pitch); });
#pragma unroll 1
    for (; count > 0; --count, first += pitch)
      add_each(call.splits, [&](int block) { return load_from_block(first, block); });
  }

  __device__ void store(const Call& call, int batch, int m, int n, int live,
                        const FourAffines& affine) const {
    const float out[] = {affine.of[0](sums.x), affine.of[1](sums.y), affine.of[2](sums.z),
                         affine.of[3](sums.w)};
    const int64_t first = (int64_t{batch} * call.out_rows + m) * call.n + n;
    if (live >= 4 && first % 4 == 0 && call.out.dtype != DType::f32) {
      at<uint2>(static_cast<uint16_t*>(call.out.data) + first) = {pack(out[0], out[1], call.out.dtype),
                                                                  pack(out[2], out[3], call.out.dtype)};
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i < live) store_float(call.out.data, first + i, call.out.dtype, out[i]);
      }
    }
  }

 private:
  template <class Load>
  __device__ void add_each(int count, Load load) {
#pragma unroll 1
    for (int first = 0; first < count; first += 4) {
      float4 parts[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i < count) parts[i] = load(first + i);
      }
      for (const float4& part : parts)
        sums = {sums.x + part.x, sums.y + part.y, sums.z + part.z, sums.w + part.w};
    }
  }
};

// A barrier for all the blocks that share K.
__device__ inline void sync_splits(const Call& call) { call.splits == 1 ? __syncthreads() : sync_cluster(); }

}  // namespace decodeops::gemv
