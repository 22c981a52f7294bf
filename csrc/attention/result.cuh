// Combines partial results, and turns the last one into an output row and its log-sum-exp.
#pragma once

#include "attention/request.cuh"

namespace decodeops::attention {

__device__ inline float4 scaled(float4 x, float factor) {
  return {__fmul_rn(x.x, factor), __fmul_rn(x.y, factor), __fmul_rn(x.z, factor), __fmul_rn(x.w, factor)};
}

constexpr int kFourStep = 32;

// kFours groups of four neighbouring columns of an unnormalised result, kFourStep columns apart.
template <int kFours = 1>
struct Partial {
  Softmax softmax;
  float4 values[kFours] = {};

  // Adding an empty part changes no bit.
  template <int kCount>
  __device__ void add(const Partial (&parts)[kCount]) {
    float reference = softmax.reference;
#pragma unroll
    for (const Partial& part : parts) reference = fmaxf(reference, part.softmax.reference);
    const float kept = softmax.move_to(reference);
#pragma unroll
    for (float4& four : values) four = scaled(four, kept);
#pragma unroll
    for (const Partial& part : parts) {
      const float weight = fast_exp2(part.softmax.reference - reference);
      softmax.sum = fmaf(part.softmax.sum, weight, softmax.sum);
#pragma unroll
      for (int i = 0; i < kFours; ++i) {
        const float4 x = part.values[i], y = values[i];
        values[i] = {fmaf(x.x, weight, y.x), fmaf(x.y, weight, y.y), fmaf(x.z, weight, y.z),
                     fmaf(x.w, weight, y.w)};
      }
    }
  }
};

// Where a row's result goes.
struct alignas(16) ResultRow {
  char* values;
  float* lse;

  ResultRow() = default;
  __device__ ResultRow(char* values, float* lse) : values(values), lse(lse) {}

  __device__ ResultRow(const DecodeCall& call, int token, int head)
      : values(row_at(call.out, token, head)), lse(&element_at(call.lse, token, head)) {}

  template <int kFours>
  __device__ void store(const DecodeCall& call, int column, const float4 (&fours)[kFours],
                        float log_sum) const {
    const DType dtype = call.out.dtype;
    const auto store_all = [&](auto element) {
      using T = decltype(element);
#pragma unroll
      for (int i = 0; i < kFours; ++i) {
        const float4 v = fours[i];
        T* const to = reinterpret_cast<T*>(values) + column + i * kFourStep;
        if constexpr (sizeof(T) == 4) {
          at<float4>(to) = v;
        } else {
          at<uint2>(to) = {pack<T>(v.x, v.y), pack<T>(v.z, v.w)};
        }
      }
    };
    dtype == DType::bf16 ? store_all(bfloat16()) : dtype == DType::f16 ? store_all(half()) : store_all(0.f);
    if (column == 0 && call.lse.data) *lse = log_sum;
  }

  template <int kFours>
  __device__ void finish(const DecodeCall& call, const HeadTerms& terms, Partial<kFours> result,
                         int column) const {
    const float factor = result.softmax.close(terms.v_scale, terms.sink);
#pragma unroll
    for (float4& four : result.values) four = scaled(four, factor);
    const float log_sum = result.softmax.log_sum(call.lse_base2);
    store(call, column, result.values, log_sum);
  }
};

}  // namespace decodeops::attention
