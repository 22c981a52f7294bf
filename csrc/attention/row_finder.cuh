// Finds the cache's rows for a block's keys, with page lookups that run a step ahead, and copies them.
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

struct KeySlot {
  uint32_t page, offset;
  bool is_read;
};

// One head's rows of K or V.
struct HeadCache {
  uint64_t origin, page_bytes, row_bytes;

  __device__ HeadCache(Rows<3> cache, int kv_head, int element_bytes, int lead_bytes = 0)
      : origin(reinterpret_cast<uintptr_t>(cache.data) + kv_head * cache.stride[2] * element_bytes -
               lead_bytes),
        page_bytes(cache.stride[0] * element_bytes),
        row_bytes(cache.stride[1] * element_bytes) {}

  __device__ uint64_t row(const DecodeCall& call, KeySlot slot, const void* if_unread) const {
    const uint64_t row = origin + slot.page * page_bytes + slot.offset * row_bytes;
    const auto stand_in = reinterpret_cast<uintptr_t>(slot.is_read ? &kNanRow : if_unread);
    return slot.is_read && slot.page < static_cast<uint32_t>(call.table.page_count) ? row : stand_in;
  }
};

// A lane follows the key that lies `lane_key` after the start of each step of the block's segments. Where
// the warps take turns, it follows that of each of its warp's tiles.
template <bool kTakesTurns>
class RowFinder {
 public:
  __device__ RowFinder(const DecodeCall& call, const WorkList& list, int warp, int lane_key)
      : call_(call), segment_(list.segments), segments_left_(list.count), warp_(warp), lane_key_(lane_key) {
    move_to_next_tile();
    if (next_entry_.data) prefetch_line(next_entry_.data);
  }

  // Must follow the constructor, which reads nothing that an earlier kernel may still write.
  __device__ void fetch_page() {
    if (next_entry_.data) next_page_.fetch(next_entry_, 0);
  }

  __device__ bool has_tile() const { return segments_left_ >= 0; }

  // Returns locate(slot) for this lane's next key.
  template <class Locate>
  __device__ auto take(Locate locate) {
    const auto rows = locate(KeySlot{static_cast<uint32_t>(next_page_.get()), next_offset_, next_is_read_});
    move_to_next_tile();
    fetch_page();  // Loads return in order, so this one must go ahead of the row's copies
    return rows;
  }

  // Where the table lists slots, this lane's next key. A negative slot is none.
  __device__ KeySlot next_listed(Divisor page_size) const {
    const int slot = next_page_.get(), sign = call_.table.pages.is_64_bit ? next_page_.high : next_page_.low;
    const uint32_t page = slot < 0 ? ~0u : page_size.divide(slot);
    return {page, slot - page * page_size.value, next_entry_.data && sign >= 0};
  }

 private:
  __device__ void move_to_next_tile() {
    const PageTable& table = call_.table;
    next_entry_ = {nullptr, table.pages.is_64_bit};
    while (tile_ >= end_tile_) {
      if (--segments_left_ < 0) return;
      const Segment& segment = *segment_++;
      const Request& request = segment.request;
      tile_ = kTakesTurns ? segment.first_tile_of(call_, warp_) : segment.first_tile;
      end_tile_ = kTakesTurns ? segment.end_tile : max(segment.end_tile, tile_ + 1);  // Even without keys
      const int padding = table.pages.data ? 0 : request.first_entry;
      first_key_ = padding + request.first_key, end_key_ = padding + segment.end_key();
      own_key_ = padding + lane_key_;
      entries_ = skip_indices(table.pages, request.index * table.row_stride + request.first_entry);
      next_page_ = {request.index, 0};  // Stays so for a dense cache
    }
    const int key = tile_ * kTileKeys + own_key_, entry = call_.page_size.divide(key);
    tile_ = tile_after(call_, tile_);
    next_is_read_ = key >= first_key_ && key < end_key_;
    next_offset_ = key - entry * call_.page_size.value;
    if (next_is_read_ && table.pages.data) next_entry_ = skip_indices(entries_, entry);
  }

  const DecodeCall& call_;
  const Segment* segment_;
  int segments_left_;
  const int warp_, lane_key_;
  int tile_ = 0, end_tile_ = 0, first_key_ = 0, end_key_ = 0, own_key_ = 0;
  Indices entries_, next_entry_;

  PendingIndex next_page_;
  uint32_t next_offset_ = 0;
  bool next_is_read_ = false;
};

// A whole warp copies 16 rows of the cache to a swizzled tile, with a request for each 128 bytes of a row.
template <int kRowBytes, int kPieceBytes = 16>
class RowCopier {
  using Tile = Swizzled<kRowBytes>;
  static constexpr int kLanesPerRow = std::min(kRowBytes, 128) / kPieceBytes;

 public:
  // The lanes from `first_lane` on hold the rows' addresses. What lies past `live_bytes` becomes zeros.
  __device__ void copy(SharedAddress tile, uint64_t address, int first_lane, int live_bytes) const {
#pragma unroll
    for (int row = 0; row < kTileKeys; row += kWarpSize / kLanesPerRow) {
      const char* from =
          reinterpret_cast<const char*>(from_lane(address, first_row_ + first_lane + row) + first_byte_);
#pragma unroll
      for (int byte = 0; byte < kRowBytes; byte += 128) {
        const SharedAddress to = Tile::skip_chunks(Tile::skip_rows(tile + target_, row), byte / 16);
        (kPieceBytes == 16 ? stream_async : copy_async<8>)(to, from + byte,
                                                           int(first_byte_) < live_bytes - byte);
      }
    }
  }

 private:
  const uint32_t lane_ = pinned(lane_id()), first_row_ = pinned(lane_ / kLanesPerRow);
  const uint32_t first_byte_ = pinned(lane_ % kLanesPerRow * kPieceBytes);
  const uint32_t target_ = pinned(Tile::offset(first_row_, first_byte_ / 16) + first_byte_ % 16);
};

}  // namespace decodeops::attention
