// What the decode kernels know of a call, of each request in it, and of each query row.
#pragma once

#include <algorithm>

#include "attention/softmax.cuh"

namespace decodeops::attention {

constexpr int kTileKeys = 16;  // One MMA's worth of keys

// For a value that all lanes share. Once the compiler knows that, branches on it cannot split a warp.
__device__ inline int uniform(int value) { return from_lane(value, 0); }

// What a worker tells merge_splits about a request of which it has only a part.
struct alignas(16) SplitRequest {
  int q_begin, q_len;
  int start, grains, line_length;  // Its place in the schedule. No grains if the worker has no such part
};

// The caller's parameters, and what the launcher derives from them.
struct DecodeCall : DecodeParams {
  Indices first_entries;
  uint32_t padding_mask = 0;  // All ones for a dense cache, whose first entries count slots of padding
  Divisor page_size;
  Divisor heads;
  Divisor group;         // Query heads per KV head
  Divisor workers;       // Blocks that share the keys of one KV head, for the same query rows
  Divisor piece_tokens;  // A request with more query tokens is cut into pieces
  int max_length = 0;
  bool cache_is_aligned = false;
  int overhang = 0;  // Bytes of the neighbouring head that come with a row: after an even head, before an odd

  int block_rows = 0;  // Query rows that a block can have
  int step_tiles = 0;  // Tiles that a block takes at a time, a power of two
  int stages = 0;

  // The schedule counts in grains of 2^grain_log2 tiles.
  int grain_log2 = 0;
  int segment_cost = 0;  // Finishing a request and starting the next
  int min_share = 1;     // Smaller shares cost more to merge than they save
  int fixed_splits = 1;  // Under batch_invariant, how many ways a request's keys are dealt out

  // Unnormalised results over part of a request's keys. A slot is the first of its tokens' places.
  float* partial_values = nullptr;  // [places, q_heads, head_size]
  Softmax* partial_softmax = nullptr;
  SplitRequest* split_requests = nullptr;  // One for each slot, but none under batch_invariant

  int64_t longest_request() const { return std::min<int64_t>(table.width * table.page_size, max_length); }
  __host__ __device__ bool has_pieces() const { return max_q_len > piece_tokens.value; }
  int64_t query_rows() const { return int64_t{group.value} * max_q_len; }  // At most, for a KV head
  __device__ int lead_bytes(int kv_head) const { return kv_head % 2 * overhang; }
  __device__ int partial_row(int place, int head) const { return place * q_heads + head; }
};

// All but what depends on the mainloop.
DecodeCall make_call(const DecodeParams& params);

// Cuts long queries into pieces. Returns how many blocks, of `block_rows` rows each, share a piece's rows.
int plan_pieces(DecodeCall& call, int block_rows);

// Fills in how the keys are shared out, and allocates the partial results.
void plan_splits(DecodeCall& call, int blocks_per_worker, const Gpu& gpu);

// Launches the second kernel, if any request can have been split.
void merge_splits(const DecodeCall& call, const Gpu& gpu);

// Each is instantiated in a file for each dtype, so that they compile in parallel.
template <class Cache>
void launch_few_rows(DecodeCall& call, const Gpu& gpu);
template <class Cache, bool kFp8Scores = false>
void launch_many_rows(DecodeCall& call, const Gpu& gpu);
void launch_sparse_latent(DecodeCall& call, const Gpu& gpu);

// A request, or a piece of one. A causal piece is its request as it stood after the piece's last token.
struct Request {
  int first_key, length;  // Keys before the first are outside every query's window
  int first_entry;        // In a flat page table; in a dense cache, the slot of key 0
  int index;
  int q_begin, q_len;
  int prefix;     // The keys that come before the new ones
  int is_broken;  // Its length or page range is impossible. It has no keys, and its result is NaN

  __device__ int first_tile() const { return unsigned(first_key) / kTileKeys; }
  __device__ int end_tile() const { return ceil_div<unsigned>(length, kTileKeys); }

  __device__ int pieces(const DecodeCall& call) const {
    return call.piece_tokens.divide(max(q_len, 1) - 1) + 1;
  }

  __device__ Request piece(const DecodeCall& call, int number) const {
    const int earlier = number * call.piece_tokens.value;
    Request piece = *this;
    piece.q_begin += earlier;
    piece.q_len = min(q_len - earlier, call.piece_tokens.value);
    if (!call.tree_mask.data) {
      piece.prefix += earlier;
      piece.length = max(0, piece.prefix + piece.q_len);
      piece.first_key = max(0, piece.prefix + 1 - call.window);
    }
    return piece;
  }
};

__device__ inline bool owns_valid_tokens(const DecodeCall& call, uint32_t q_begin, uint32_t q_end) {
  return (q_begin <= q_end) & (q_end <= uint32_t(call.tokens)) &
         (q_end - q_begin <= uint32_t(call.max_q_len));
}

__device__ inline Request load_request(const DecodeCall& call, int index) {
  const PendingIndex length = fetch_index(call.table.lengths, index),
                     first_entry = fetch_index(call.first_entries, index);
  PendingIndex end_entry = {static_cast<int>(call.table.width)}, first_token = {index},
               end_token = {index + 1};
  if (call.table.indptr.data) end_entry.fetch(call.table.indptr, index + 1);
  if (call.q_indptr.data) first_token.fetch(call.q_indptr, index), end_token.fetch(call.q_indptr, index + 1);
  const int q_begin = first_token.get(), q_end = end_token.get(), entry = first_entry.get();
  const int q_len = owns_valid_tokens(call, q_begin, q_end) ? q_end - q_begin : 0;
  const uint32_t padding = entry & call.padding_mask, first = entry - padding, end = end_entry.get();
  const uint64_t capacity = uint64_t{end - first} * uint32_t(call.table.page_size);
  const uint64_t keys = call.table.lengths.data ? uint32_t(length.get()) : capacity;
  // As unsigned numbers, negative ones are too large.
  const bool is_broken = (entry < 0) | (first > end) | (end > uint32_t(call.table.width)) |
                         (keys > capacity) | (keys > uint32_t(call.max_length));
  const int seen = is_broken | (q_len == 0) ? 0 : max(0, int(uint32_t(keys) - padding));
  const int prefix = seen - q_len;
  return {max(0, prefix + 1 - call.window), seen, entry, index, q_begin, q_len, prefix, is_broken};
}

// The query rows of a KV head run through its group of heads first, then through the request's tokens.
struct QueryRow {
  int q_token, head;

  __device__ QueryRow(const DecodeCall& call, int kv_head, int row)
      : q_token(call.group.divide(row)), head((kv_head - q_token) * call.group.value + row) {}
};

__device__ inline HeadTerms load_head_terms(const DecodeCall& call, int kv_head, int head) {
  const PendingFloat loads[] = {{call.q_scale, kv_head},
                                {call.k_scale, kv_head},
                                {call.alibi_slopes, head},
                                {call.v_scale, kv_head},
                                {call.sinks, head}};
  return {call.sm_scale * kLog2E * loads[0].get(call.q_scale, 1) * loads[1].get(call.k_scale, 1),
          loads[2].get(call.alibi_slopes, 0) * kLog2E, loads[3].get(call.v_scale, 1),
          __fmul_rn(loads[4].get(call.sinks, -INFINITY), kLog2E)};
}

// Says which of the keys before `end_key` a row sees. It reads the tree mask kInFlight bytes at a time.
template <int kInFlight>
__device__ void place_row(RowRules& row, const DecodeCall& call, const Request& request, int q_token,
                          int end_key) {
  if (!call.tree_mask.data) {
    row.position = request.prefix + q_token;
    return row.see(max(0, row.position + 1 - call.window), min(row.position + 1, end_key));
  }
  const int new_keys = q_token < request.q_len ? request.length - request.prefix : 0;
  int seen = 0;
  row.earlier_bits = 0;
#pragma unroll 1
  for (int first = 0; first < new_keys; first += kInFlight) {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const bool is_set =
          first + i < new_keys && element_at(call.tree_mask, request.q_begin + q_token, first + i);
      bits |= uint32_t{is_set} << i;
    }
    if (first % 32 == 0) row.earlier_bits |= seen << first / 4, row.tree[first / 32] = 0;
    row.tree[first / 32] |= bits << first % 32;
    seen += __popc(bits);
  }
  row.position = request.prefix + max(seen, 1) - 1;
  // A window that begins among the new keys counts only those that the row sees.
  int first = min(row.position + 1 - call.window, request.prefix);
#pragma unroll 1
  for (int left = seen - call.window, j = 0; left > 0; ++j, ++first) left -= row.tree[j / 32] >> j % 32 & 1;
  row.see(max(0, first), end_key);
}

}  // namespace decodeops::attention
