// Results on their way out: partial ones combined, an output row and its log-sum-exp, and the rows of tokens
// that no request computes.
#pragma once

#include "attention/schedule.cuh"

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
  __device__ ResultRow(const DecodeCall& call, int token, int head)
      : values(row_at(call.out, token, head)), lse(&element_at(call.lse, token, head)) {}

  template <int kFours>
  __device__ void finish(const DecodeCall& call, const HeadTerms& terms, Partial<kFours> result,
                         int column) const {
    const float factor = result.softmax.close(terms.v_scale, terms.sink);
    const DType dtype = call.out.dtype;
    const auto store_all = [&](auto element) {
      using T = decltype(element);
#pragma unroll
      for (int i = 0; i < kFours; ++i) {
        const float4 v = scaled(result.values[i], factor);
        T* const to = reinterpret_cast<T*>(values) + column + i * kFourStep;
        if constexpr (sizeof(T) == 4) at<float4>(to) = v;
        if constexpr (sizeof(T) == 2) at<uint2>(to) = {pack<T>(v.x, v.y), pack<T>(v.z, v.w)};
      }
    };
    dtype == DType::bf16 ? store_all(bfloat16()) : dtype == DType::f16 ? store_all(half()) : store_all(0.f);
    if (column == 0 && call.lse.data) *lse = result.softmax.log_sum(call.lse_base2);
  }
};

enum class Owner { none, bad, valid };

// Bad ranges may be in any order, so this looks at all of them.
__device__ inline Owner search_owner(const DecodeCall& call, int token, Owner owner = Owner::none) {
#pragma unroll 1
  for (int i = 0; i < call.requests; ++i) {
    if (token < load_wide_index(call.q_indptr, i) || token >= load_wide_index(call.q_indptr, i + 1)) continue;
    if (owns_valid_tokens(call, load_index(call.q_indptr, i), load_index(call.q_indptr, i + 1)))
      return Owner::valid;
    owner = Owner::bad;
  }
  return owner;
}

// The tokens of a bad range are NaN. Those outside every range are empty, or if any range is bad, as
// `beside_bad` says. By one warp of each worker, for the query heads of one KV head.
__device__ inline void write_unowned_tokens(const DecodeCall& call, Place place,
                                            Owner beside_bad = Owner::none) {
  const auto [kv_head, first_row, worker] = place;
  if (!call.q_indptr.data || first_row > 0) return;
  const PendingIndex first = fetch_index(call.q_indptr, 0), end = fetch_index(call.q_indptr, call.requests);
  bool are_valid = true;  // As the token ranges nearly always are
#pragma unroll 2
  for (int i = lane_id(); i < call.requests; i += kWarpSize)
    are_valid &= owns_valid_tokens(call, load_index(call.q_indptr, i), load_index(call.q_indptr, i + 1));
  const bool is_in_order = !__any_sync(kAllLanes, !are_valid);
#pragma unroll 1
  for (int token = worker * kWarpSize + lane_id(); token < call.tokens;
       token += call.workers.value * kWarpSize) {
    Owner owner = first.get() <= token && token < end.get() ? Owner::valid : Owner::none;
    if (!is_in_order) owner = search_owner(call, token, beside_bad);
    if (owner == Owner::valid) continue;
    const Partial<> nothing = {{-FLT_MAX, owner == Owner::bad ? NAN : 0}};
#pragma unroll 1
    for (int head = kv_head * call.group.value; head < (kv_head + 1) * call.group.value; ++head)
#pragma unroll 1
      for (int column = 0; column < call.head_size; column += 4)
        ResultRow(call, token, head).finish(call, {}, nothing, column);
  }
}

}  // namespace decodeops::attention
