// A group of queries: where its tokens lie, and which keys its lists name.
#pragma once

#include "attention/sparse/index_tensor.cuh"
#include "device/warp.cuh"

namespace decodeops::attention::sparse {

// A request's tokens in q, or in k and v.
struct TokenRange {
  int begin = 0, length;
  bool is_valid = true;

  __device__ TokenRange(const Indices& indptr, int request, int tokens, int max_length) : length(tokens) {
    if (!indptr.data) return;
    const PendingIndex first = fetch_index(indptr, request), last = fetch_index(indptr, request + 1);
    const int end = last.get();
    begin = first.get();
    is_valid = 0 <= begin && begin <= end && end <= tokens && end - begin <= max_length;
    length = is_valid ? end - begin : 0;
  }
};

__device__ inline TokenRange query_range(const AttentionParams& params, int request) {
  return {params.q_indptr, request, params.q_tokens, params.groups * kGroupQueries};
}

__device__ inline TokenRange key_range(const AttentionParams& params, int request) {
  return {params.kv_indptr, request, params.kv_tokens, kMaxLength};
}

// What a row of a tile holds in place of a token. As unsigned numbers, both lie above any limit.
constexpr int kNoToken = -1;
constexpr int kBadToken = -2;  // Turns the group's results into NaN

// Deals out a group's keys in tiles: one for each block, and then the columns, 64 at a time. A thread follows
// one row of the tiles.
class KeyTiles {
 public:
  // Keys from `key_limit` on are left out, as no query of the group sees them.
  __device__ KeyTiles(const AttentionParams& params, int request, int head, int group, const TokenRange& keys,
                      int key_limit, int row)
      : offsets_(entries_at(params.blocks.entries, request, head, group)),
        columns_(entries_at(params.columns.entries, request, head, group)),
        block_count_(load_index(entries_at(params.blocks.counts, request, head, group), 0)),
        column_count_(load_index(entries_at(params.columns.counts, request, head, group), 0)),
        kv_len_(keys.length),
        key_limit_(key_limit),
        row_(row) {
    if (!keys.is_valid || block_count_ < 0 || block_count_ > params.blocks.width || column_count_ < 0 ||
        column_count_ > params.columns.width) {
      block_count_ = 1, column_count_ = 0, entry_.low = kBadToken;  // A list of one bad block
    } else {
      fetch(0);
    }
    // The shuffles tell the compiler that the loop over tiles can use uniform registers.
    block_count_ = from_lane(block_count_, 0), column_count_ = from_lane(column_count_, 0);
  }

  // Even empty lists have one tile.
  __device__ int count() const { return max(1, block_count_ + ceil_div(column_count_, kBlockKeys)); }

  // Only starts the load. The first tile's has been started.
  __device__ void fetch(int tile) {
    entry_ = {};
    if (tile < block_count_) entry_.fetch(offsets_, tile);
    if (tile >= block_count_ && column(tile) < column_count_) entry_.fetch(columns_, column(tile));
  }

  // The key in this thread's row of the tile that was fetched last.
  __device__ int key(int tile) const {
    const int entry = entry_.get();
    if (tile >= block_count_ && column(tile) >= column_count_) return kNoToken;
    if (entry < 0 || entry >= kv_len_) return kBadToken;
    const int key = tile < block_count_ ? entry + row_ : entry;
    return key < key_limit_ ? key : kNoToken;
  }

 private:
  __device__ int column(int tile) const { return (tile - block_count_) * kBlockKeys + row_; }

  Indices offsets_, columns_;
  int block_count_, column_count_;
  int kv_len_, key_limit_, row_;
  PendingIndex entry_;
};

}  // namespace decodeops::attention::sparse
