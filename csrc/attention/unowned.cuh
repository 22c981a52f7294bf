// Results for the query tokens that no request computes.
#pragma once

#include "attention/result.cuh"
#include "attention/schedule.cuh"

namespace decodeops::attention {

// Whether every request's token range is valid, as they nearly always are. By a whole warp.
__device__ inline bool all_ranges_are_valid(const DecodeCall& call) {
  bool valid = true;
#pragma unroll 2
  for (int i = lane_id(); i < call.requests; i += kWarpSize) {
    const PendingIndex begin = fetch_index(call.q_indptr, i), end = fetch_index(call.q_indptr, i + 1);
    valid &= owns_valid_tokens(call, begin.get(), end.get());
  }
  return !__any_sync(kAllLanes, !valid);
}

enum class Owner { none, bad, valid };

// Bad ranges may be in any order, so this looks at all of them.
__device__ inline Owner search_owner(const DecodeCall& call, int token) {
  Owner owner = Owner::none;
#pragma unroll 1
  for (int i = 0; i < call.requests; ++i) {
    if (token < load_wide_index(call.q_indptr, i) || token >= load_wide_index(call.q_indptr, i + 1)) continue;
    if (owns_valid_tokens(call, load_index(call.q_indptr, i), load_index(call.q_indptr, i + 1)))
      return Owner::valid;
    owner = Owner::bad;
  }
  return owner;
}

// Tokens outside every request are empty, and those of a request with a bad token range are NaN. By one
// warp of each worker, for the query heads of one KV head.
__device__ inline void write_unowned_tokens(const DecodeCall& call, Place place) {
  const auto [kv_head, first_row, worker] = place;
  if (!call.q_indptr.data || first_row > 0) return;
  const PendingIndex first = fetch_index(call.q_indptr, 0), end = fetch_index(call.q_indptr, call.requests);
  const bool is_in_order = all_ranges_are_valid(call);
#pragma unroll 1
  for (int token = worker * kWarpSize + lane_id(); token < call.tokens;
       token += call.workers.value * kWarpSize) {
    const Owner owner = !is_in_order                                ? search_owner(call, token)
                        : first.get() <= token && token < end.get() ? Owner::valid
                                                                    : Owner::none;
    if (owner == Owner::valid) continue;
    const float value = owner == Owner::bad ? NAN : 0, lse = owner == Owner::bad ? NAN : -INFINITY;
#pragma unroll 1
    for (int head = kv_head * call.group.value; head < (kv_head + 1) * call.group.value; ++head) {
      const ResultRow row(call, token, head);
#pragma unroll 1
      for (int column = 0; column < call.head_size; column += 4)
        row.store<1>(call, column, {{value, value, value, value}}, lse);
    }
  }
}

}  // namespace decodeops::attention
