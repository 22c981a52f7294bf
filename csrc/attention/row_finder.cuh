// Finds the rows of a warp's tiles in the cache, with page lookups that run a tile ahead.
#pragma once

#include "attention/schedule.cuh"

namespace decodeops::attention {

struct alignas(128) FilledRow {
  uint32_t words[512];

  constexpr explicit FilledRow(uint32_t fill) : words() {
    for (uint32_t& word : words) word = fill;
  }
};

// Copied in place of rows that must not be read, and of rows whose page does not exist. All ones is NaN in
// every cache dtype.
static __device__ const FilledRow kZeroRow(0), kNanRow(~0u);

// The tiles of a segment that a warp goes through, and the key at which its reading ends.
struct Turns {
  int first_tile, end_tile, end_key;
};

// Lanes 0 to 15 find the rows of K, and the others those of V.
template <class Cache, Turns kTurnsOf(const DecodeCall&, const Segment&, int warp)>
class RowFinder {
 public:
  __device__ RowFinder(const DecodeCall& call, const Agenda& agenda, int warp, int kv_head)
      : call_(call), segment_(agenda.segments), segments_left_(agenda.count), warp_(warp) {
    const Rows<3> cache = lane_id() < kTileKeys ? call.k : call.v;
    origin_ = reinterpret_cast<uintptr_t>(cache.data) + kv_head * cache.stride[2] * sizeof(Cache);
    page_bytes_ = cache.stride[0] * sizeof(Cache);
    row_bytes_ = cache.stride[1] * sizeof(Cache);
    move_to_next_tile();
    if (next_entry_.data) prefetch_line(next_entry_.data);
  }

  // Must follow the constructor, which reads nothing that an earlier kernel may still write.
  __device__ void fetch_page() {
    if (next_entry_.data) next_page_.fetch(next_entry_, 0);
  }

  __device__ bool has_tile() const { return segments_left_ >= 0; }

  // The address of this lane's row of the next tile, or of a stand-in.
  __device__ uint64_t take_row() {
    const uint64_t row = next_row();
    move_to_next_tile();
    fetch_page();  // Loads return in order, so this one must go ahead of the row's copies
    return row;
  }

 private:
  __device__ void move_to_next_tile() {
    const PageTable& table = call_.table;
    next_entry_ = {nullptr, table.pages.is_64_bit};
    while (tile_ >= end_tile_) {
      if (--segments_left_ < 0) return;
      const Segment& segment = *segment_++;
      const Request& request = segment.request;
      const Turns turns = kTurnsOf(call_, segment, warp_);
      tile_ = turns.first_tile, end_tile_ = turns.end_tile;
      first_key_ = request.first_key, end_key_ = turns.end_key;
      entries_ = skip_indices(table.pages, request.index * table.row_stride + request.first_entry);
      next_page_ = {request.index, 0};  // Stays so for a dense cache
    }
    const int key = tile_ * kTileKeys + lane_id() % kTileKeys, entry = call_.page_size.divide(key);
    tile_ = tile_after(call_, tile_);
    next_is_read_ = key >= first_key_ && key < end_key_;
    next_offset_ = key - entry * call_.page_size.value;
    if (next_is_read_ && table.pages.data) next_entry_ = skip_indices(entries_, entry);
  }

  __device__ uint64_t next_row() const {
    const auto page = static_cast<uint32_t>(next_page_.get());
    const uint64_t row = origin_ + page * page_bytes_ + next_offset_ * row_bytes_;
    const auto stand_in = reinterpret_cast<uintptr_t>(next_is_read_ ? &kNanRow : &kZeroRow);
    return next_is_read_ && page < static_cast<uint32_t>(call_.table.page_count) ? row : stand_in;
  }

  const DecodeCall& call_;
  uint64_t origin_, page_bytes_, row_bytes_;

  const Segment* segment_;
  int segments_left_;
  const int warp_;
  int tile_ = 0, end_tile_ = 0, first_key_ = 0, end_key_ = 0;
  Indices entries_, next_entry_;

  PendingIndex next_page_;
  uint32_t next_offset_ = 0;
  bool next_is_read_ = false;
};

}  // namespace decodeops::attention
