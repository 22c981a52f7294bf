// Copies a warp's tiles from the cache to its ring in shared memory, ahead of the arithmetic.
#pragma once

#include "attention/schedule.cuh"
#include "device/tile.cuh"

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

// Goes through the same tiles as the arithmetic does, but earlier, so the stream of copies runs on across
// the ends of requests. Its page lookups run a tile earlier still.
template <class Cache, int kHeadSize>
class Feeder {
  using Tile = Swizzled<kHeadSize * sizeof(Cache)>;
  static constexpr int kLanesPerRow = Tile::kChunks < 8 ? Tile::kChunks : 8;  // A 128-byte line per request

 public:
  // Lanes 0 to 15 find the rows of K, and the others those of V.
  __device__ Feeder(const DecodeCall& call, const Agenda& agenda, int warp, int kv_head)
      : call_(call), segment_(agenda.segments), segments_left_(agenda.count), warp_(warp) {
    const Rows<3> cache = lane_id() < kTileKeys ? call.k : call.v;
    origin_ = reinterpret_cast<uintptr_t>(cache.data) + kv_head * cache.stride[2] * sizeof(Cache);
    page_bytes_ = cache.stride[0] * sizeof(Cache);
    row_bytes_ = cache.stride[1] * sizeof(Cache);
    first_row_ = pinned(lane_id() / kLanesPerRow);
    first_byte_ = pinned(lane_id() % kLanesPerRow * 16);
    target_ = pinned(Tile::offset(lane_id() / kLanesPerRow, lane_id() % kLanesPerRow));
    move_to_next_tile();
    if (next_entry_.data) prefetch_line(next_entry_.data);
  }

  // Must follow the constructor, which reads nothing that an earlier kernel may still write.
  __device__ void fetch_page() {
    if (next_entry_.data) next_page_.fetch(next_entry_, 0);
  }

  // Starts on the next tile. Each copy commits a group even when the tiles have run out, so that the
  // arithmetic can always wait for a fixed number of groups.
  __device__ void copy_keys(SharedAddress keys) {
    has_tile_ = segments_left_ >= 0;
    if (has_tile_) {
      row_ = next_row();
      move_to_next_tile();
      fetch_page();  // Loads return in order, so this one must go ahead of the copies
      copy_rows(keys, 0);
    }
    commit_copies();
  }

  __device__ void copy_values(SharedAddress values) {
    if (has_tile_) copy_rows(values, kTileKeys);
    commit_copies();
  }

 private:
  __device__ void move_to_next_tile() {
    const PageTable& table = call_.table;
    next_entry_ = {nullptr, table.pages.is_64_bit};
    while (tile_ >= end_tile_) {
      if (--segments_left_ < 0) return;
      const Segment& segment = *segment_++;
      const Request& request = segment.request;
      tile_ = segment.first_tile_of(call_, warp_), end_tile_ = segment.end_tile;
      first_key_ = request.first_key, length_ = request.length;
      entries_ = skip_indices(table.pages, request.index * table.row_stride + request.first_entry);
      next_page_ = {request.index, 0};  // Stays so for a dense cache
    }
    const int key = tile_ * kTileKeys + lane_id() % kTileKeys, entry = call_.page_size.divide(key);
    tile_ = tile_after(call_, tile_);
    next_is_read_ = key >= first_key_ && key < length_;
    next_offset_ = key - entry * call_.page_size.value;
    if (next_is_read_ && table.pages.data) next_entry_ = skip_indices(entries_, entry);
  }

  __device__ uint64_t next_row() const {
    const auto page = static_cast<uint32_t>(next_page_.get());
    const uint64_t row = origin_ + page * page_bytes_ + next_offset_ * row_bytes_;
    const auto stand_in = reinterpret_cast<uintptr_t>(next_is_read_ ? &kNanRow : &kZeroRow);
    return next_is_read_ && page < static_cast<uint32_t>(call_.table.page_count) ? row : stand_in;
  }

  __device__ void copy_rows(SharedAddress tile, int first_lane) const {
    // FP8 rows need only be aligned to 8 bytes.
    sizeof(Cache) > 1 || call_.cache_is_aligned ? copy_rows<16>(tile, first_lane)
                                                : copy_rows<8>(tile, first_lane);
  }

  // The head's padding becomes zeros.
  template <int kPieceBytes>
  __device__ void copy_rows(SharedAddress tile, int first_lane) const {
#pragma unroll
    for (int row = 0; row < kTileKeys; row += kWarpSize / kLanesPerRow) {
      const char* from =
          reinterpret_cast<const char*>(from_lane(row_, first_row_ + first_lane + row) + first_byte_);
      const SharedAddress to = Tile::skip_rows(tile + target_, row);
#pragma unroll
      for (int i = 0; i < Tile::kChunks / kLanesPerRow * (16 / kPieceBytes); ++i) {
        const int byte = i * kPieceBytes / 16 * 128 + i * kPieceBytes % 16;
        (kPieceBytes == 16 ? stream_async
                           : copy_async<8>)(to + byte, from + byte,
                                            int(first_byte_) < call_.head_size * int{sizeof(Cache)} - byte);
      }
    }
  }

  const DecodeCall& call_;
  uint64_t origin_, page_bytes_, row_bytes_;
  uint32_t first_row_, first_byte_, target_;

  const Segment* segment_;
  int segments_left_;
  const int warp_;
  int tile_ = 0, end_tile_ = 0, first_key_ = 0, length_ = 0;
  Indices entries_, next_entry_;

  PendingIndex next_page_;
  uint32_t next_offset_ = 0;
  bool next_is_read_ = false;

  bool has_tile_ = false;
  uint64_t row_ = 0;
};

}  // namespace decodeops::attention
