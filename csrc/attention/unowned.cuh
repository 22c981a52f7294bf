// Results for the query tokens that no request computes.
#pragma once

#include "attention/result.cuh"

namespace decodeops::attention {

// Whether the requests' token ranges are all valid and cover q. They nearly always do.
__device__ inline bool all_tokens_are_owned(const DecodeCall& call) {
  bool owned = call.requests > 0;
#pragma unroll 2
  for (int i = lane_id(); i < call.requests; i += kWarpSize) {
    const PendingIndex begin = fetch_index(call.q_indptr, i), end = fetch_index(call.q_indptr, i + 1);
    owned &= owns_valid_tokens(call, begin.get(), end.get()) && (i > 0 || begin.get() == 0) &&
             (i + 1 < call.requests || end.get() == call.tokens);
  }
  return !__any_sync(kAllLanes, !owned);
}

// Tokens outside every request are empty, and those of a request with a bad token range are NaN. By one
// warp of each worker, for the query heads of one KV head.
__device__ inline void write_unowned_tokens(const DecodeCall& call, int worker, int kv_head) {
  if (!call.q_indptr.data || all_tokens_are_owned(call)) return;
  const auto boundary = [&](int request) { return load_wide_index(call.q_indptr, request); };
  const int64_t first = boundary(0), end = boundary(call.requests);
#pragma unroll 1
  for (int token = worker * kWarpSize + lane_id(); token < call.tokens;
       token += call.workers.value * kWarpSize) {
    float value = 0, lse = -INFINITY;
    if (first <= token && token < end) {
      int low = 0;
      for (int high = call.requests; high - low > 1;) {
        const int middle = (low + high) / 2;
        (boundary(middle) <= token ? low : high) = middle;
      }
      if (owns_valid_tokens(call, load_index(call.q_indptr, low), load_index(call.q_indptr, low + 1)))
        continue;
      value = lse = NAN;
    }
#pragma unroll 1
    for (int head = kv_head * call.group.value; head < (kv_head + 1) * call.group.value; ++head) {
      const ResultRow row(call, token, head);
#pragma unroll 1
      for (int column = 0; column < call.head_size; column += 4)
        row.store(call, column, {value, value, value, value}, lse);
    }
  }
}

}  // namespace decodeops::attention
