// Combines partial results, and turns the last one into an output row and its log-sum-exp.
#pragma once

#include "attention/queries.cuh"

namespace decodeops::attention {

// Four neighbouring columns of an unnormalised result. The intrinsics forbid the compiler to fuse
// differently in different kernels, which batch invariance relies on.
struct Partial {
  Softmax softmax;
  float4 values = {0, 0, 0, 0};

  __device__ void raise_max(float new_max) {
    const float factor = fast_exp2(softmax.max - new_max);
    softmax = {new_max, __fmul_rn(softmax.sum, factor)};
    values = {__fmul_rn(values.x, factor), __fmul_rn(values.y, factor), __fmul_rn(values.z, factor),
              __fmul_rn(values.w, factor)};
  }

  // The other's max must not exceed ours.
  __device__ void add(const Partial& other) {
    const float factor = fast_exp2(other.softmax.max - softmax.max);
    softmax.sum = fmaf(other.softmax.sum, factor, softmax.sum);
    values = {fmaf(other.values.x, factor, values.x), fmaf(other.values.y, factor, values.y),
              fmaf(other.values.z, factor, values.z), fmaf(other.values.w, factor, values.w)};
  }
};

// What a head adds to its result. Loaded apart from the result, so that both can travel at once.
struct HeadTerms {
  float v_scale, sink;

  __device__ HeadTerms(const DecodeCall& call, int head) {
    v_scale = load_float(call.v_scale, call.group.divide(head), 1);
    sink = __fmul_rn(load_float(call.sinks, head, -INFINITY), kLog2E);
  }
};

__device__ inline void store_result(const DecodeCall& call, int token, int head, int column, float4 values,
                                    float lse) {
  char* row = row_at(call.out, token, head);
  if (call.out.dtype == DType::f32) {
    at<float4>(row + 4 * column) = values;
  } else {
    at<uint2>(row + 2 * column) = {pack(values.x, values.y, call.out.dtype),
                                   pack(values.z, values.w, call.out.dtype)};
  }
  if (column == 0 && call.lse.data) element_at(call.lse, token, head) = lse;
}

__device__ inline void finish_result(const DecodeCall& call, int token, int head, int column, HeadTerms terms,
                                     Partial result) {
  if (call.sinks.data) {
    result.raise_max(fmaxf(result.softmax.max, terms.sink));
    result.add({{terms.sink, 1}});
  }
  const Softmax softmax = result.softmax;
  const float factor = softmax.sum == 0 ? 0 : __fdividef(terms.v_scale, softmax.sum);
  const float4 v = result.values;
  const float lse = __fadd_rn(softmax.max, log2f(softmax.sum));
  store_result(call, token, head, column, {v.x * factor, v.y * factor, v.z * factor, v.w * factor},
               call.lse_base2 ? lse : lse * kLn2);
}

}  // namespace decodeops::attention
