// What the decode kernels know of a call and of each request in it.
#pragma once

#include "attention/kernels.h"
#include "device/memory.cuh"
#include "device/warp.cuh"

namespace decodeops::attention {

constexpr int kTileKeys = 16;  // One MMA's worth of keys

// Where a softmax stands, in base-2 logits: `sum` adds up 2^(logit - max). Starting from a finite `max`
// keeps differences of two empty states free of NaN.
struct alignas(8) Softmax {
  float max = -FLT_MAX;
  float sum = 0;
};

// The caller's parameters, and what the launcher derives from them.
struct DecodeCall : DecodeParams {
  Divisor page_size;
  Divisor group;    // Query heads per KV head
  Divisor workers;  // Blocks that share the keys of one KV head
  int max_length = 0;
  bool cache_is_aligned = false;

  int math_warps = 0;  // A power of two
  int stages = 0;      // Tiles in a warp's ring: 1 or 2
  int merge_rows = 0;  // Query rows that a block can have

  int fixed_splits = 1;  // Under batch_invariant, how many ways a request's keys are dealt out
  int slots_per_request = 0;

  // Unnormalised results over part of a request's keys, [slot, max_q_len, q_heads].
  float* partial_values = nullptr;  // Each has head_size values
  Softmax* partial_softmax = nullptr;

  __device__ int partial_row(int slot, int q_token, int head) const {
    return (slot * max_q_len + q_token) * q_heads + head;
  }
};

struct Request {
  int first_key, length;  // Keys before the first are outside every query's window
  int first_entry;        // In a flat page table
  int index;
  int q_begin, q_len;
  int is_broken;  // Its length or page range is impossible. It has no keys, and its result is NaN

  __device__ int prefix() const { return length - q_len; }
  __device__ int first_tile() const { return unsigned(first_key) / kTileKeys; }
  __device__ int end_tile() const { return ceil_div<unsigned>(length, kTileKeys); }
};

__device__ inline bool owns_valid_tokens(const DecodeCall& call, int q_begin, int q_end) {
  return 0 <= q_begin && q_begin <= q_end && q_end <= call.tokens && q_end - q_begin <= call.max_q_len;
}

struct PendingRequest {
  PendingIndex length, entries[2], tokens[2];

  __device__ void fetch(const DecodeCall& call, int index) {
    length = fetch_index(call.table.lengths, index);
    for (int i = 0; i < 2; ++i) {
      entries[i] = fetch_index(call.table.indptr, index + i);
      tokens[i] = fetch_index(call.q_indptr, index + i);
    }
  }

  __device__ Request get(const DecodeCall& call, int index) const {
    const PageTable& table = call.table;
    Request request = {0, 0, 0, index, index, 1, false};
    if (call.q_indptr.data) {
      const int begin = tokens[0].get(), end = tokens[1].get();
      request.q_begin = begin;
      request.q_len = owns_valid_tokens(call, begin, end) ? end - begin : 0;
    }

    int64_t pages = table.width;
    if (table.indptr.data) {
      const int begin = entries[0].get(), end = entries[1].get();
      request.is_broken = begin < 0 || end < begin || end > table.width;
      request.first_entry = begin;
      pages = int64_t{end} - begin;
    }
    const int64_t capacity = pages * table.page_size;
    const int64_t keys = table.lengths.data ? length.get() : capacity;
    request.is_broken |= keys < 0 || keys > capacity || keys > call.max_length;
    if (!request.is_broken && request.q_len > 0) {
      request.length = static_cast<int>(keys);
      request.first_key = max(0, request.prefix() + 1 - call.window);
    }
    return request;
  }
};

__device__ inline Request load_request(const DecodeCall& call, int index) {
  PendingRequest pending;
  pending.fetch(call, index);
  return pending.get(call, index);
}

}  // namespace decodeops::attention
