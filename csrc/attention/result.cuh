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

__device__ inline void store_columns(char* row, int column, DType dtype, float4 v) {
  if (dtype == DType::f32) {
    at<float4>(row + 4 * column) = v;
  } else {
    at<uint2>(row + 2 * column) = {pack(v.x, v.y, dtype), pack(v.z, v.w, dtype)};
  }
}

// Where a row's result goes.
struct alignas(16) ResultRow {
  char* values;
  float* lse;

  ResultRow() = default;

  __device__ ResultRow(const DecodeCall& call, int token, int head)
      : values(row_at(call.out, token, head)), lse(&element_at(call.lse, token, head)) {}

  __device__ void store(const DecodeCall& call, int column, float4 v, float log_sum) const {
    store_columns(values, column, call.out.dtype, v);
    if (column == 0 && call.lse.data) *lse = log_sum;
  }
};

// The factor that takes unnormalised values to the output.
__device__ inline float normaliser(Softmax softmax, float v_scale) {
  return softmax.sum == 0 ? 0 : __fdividef(v_scale, softmax.sum);
}

__device__ inline float log_sum_of(const DecodeCall& call, Softmax softmax) {
  const float lse = __fadd_rn(softmax.max, __log2f(softmax.sum));
  return call.lse_base2 ? lse : lse * kLn2;
}

// All that finishing a row needs. It is worked out long before the result exists.
struct Destination {
  ResultRow row;
  float v_scale, sink;
  int partial_index;  // Within a slot of partial results

  __device__ void finish(const DecodeCall& call, int column, Partial result) const {
    if (call.sinks.data) {
      const Partial sink_part[] = {{{sink, 1}}};
      result.add(sink_part);
    }
    result.scale_values(normaliser(result.softmax, v_scale));
    row.store(call, column, result.values, log_sum_of(call, result.softmax));
  }
};

}  // namespace decodeops::attention
