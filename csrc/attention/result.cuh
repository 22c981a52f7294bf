// Combines partial results, and turns the last one into an output row and its log-sum-exp.
#pragma once

#include "attention/request.cuh"

namespace decodeops::attention {

// Four neighbouring columns of an unnormalised result. The intrinsics forbid the compiler to fuse
// differently in different kernels, which batch invariance relies on.
struct Partial {
  Softmax softmax;
  float4 values = {0, 0, 0, 0};

  __device__ void scale_values(float factor) {
    values = {__fmul_rn(values.x, factor), __fmul_rn(values.y, factor), __fmul_rn(values.z, factor),
              __fmul_rn(values.w, factor)};
  }

  // Adding an empty part changes no bit.
  template <int kCount>
  __device__ void add(const Partial (&parts)[kCount]) {
    float max = softmax.max;
#pragma unroll
    for (const Partial& part : parts) max = fmaxf(max, part.softmax.max);
    const float kept = fast_exp2(softmax.max - max);
    softmax = {max, __fmul_rn(softmax.sum, kept)};
    scale_values(kept);
#pragma unroll
    for (const Partial& part : parts) {
      const float weight = fast_exp2(part.softmax.max - max);
      softmax.sum = fmaf(part.softmax.sum, weight, softmax.sum);
      values = {fmaf(part.values.x, weight, values.x), fmaf(part.values.y, weight, values.y),
                fmaf(part.values.z, weight, values.z), fmaf(part.values.w, weight, values.w)};
    }
  }
};

// What a query head adds to attention. Logits are in base 2.
struct HeadTerms {
  float k_scale = 0, slope = 0, v_scale = 0, sink = 0;

  HeadTerms() = default;

  __device__ HeadTerms(const DecodeCall& call, int kv_head, int head) {
    const PendingFloat loads[] = {
        {call.k_scale, kv_head}, {call.alibi_slopes, head}, {call.v_scale, kv_head}, {call.sinks, head}};
    k_scale = loads[0].get(call.k_scale, 1);
    slope = loads[1].get(call.alibi_slopes, 0) * kLog2E;
    v_scale = loads[2].get(call.v_scale, 1);
    sink = __fmul_rn(loads[3].get(call.sinks, 0), kLog2E);
  }
};

// Where a row's result goes, and what it needs there.
struct alignas(16) Destination {
  int token, head;
  float v_scale, sink;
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

__device__ inline void finish_result(const DecodeCall& call, const Destination& to, int column,
                                     Partial result) {
  if (call.sinks.data) {
    const Partial sink[] = {{{to.sink, 1}}};
    result.add(sink);
  }
  const Softmax softmax = result.softmax;
  result.scale_values(softmax.sum == 0 ? 0 : __fdividef(to.v_scale, softmax.sum));
  const float lse = __fadd_rn(softmax.max, __log2f(softmax.sum));
  store_result(call, to.token, to.head, column, result.values, call.lse_base2 ? lse : lse * kLn2);
}

}  // namespace decodeops::attention
