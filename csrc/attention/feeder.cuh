// Copies a warp's tiles from the cache to shared memory, ahead of the arithmetic.
#pragma once

#include "attention/schedule.cuh"
#include "device/tile.cuh"

namespace decodeops::attention {

// Stands in for the rows of a page that does not exist. All ones is NaN in every cache dtype.
struct alignas(16) PoisonRow {
  uint32_t words[512];

  constexpr PoisonRow() : words() {
    for (uint32_t& word : words) word = ~0u;
  }
};
static __device__ const PoisonRow kPoisonRow;

// Walks the same segments as the arithmetic does, but earlier, so the stream of copies runs on across the
// ends of requests. Its page lookups run a tile earlier still.
template <class Cache, int kHeadSize>
class Feeder {
  using Tile = SwizzledTile<kHeadSize * sizeof(Cache)>;

 public:
  __device__ Feeder(const DecodeCall& call, const Walk& walk, const Segment& first, int kv_head)
      : call_(call), walk_(walk), segment_(first), kv_head_(kv_head) {
    look_up_next_tile();
  }

  // Starts on the next tile. Each copy commits a group even when the tiles have run out, so that the
  // arithmetic can always wait for a fixed number of groups.
  __device__ void copy_keys(Tile keys) {
    has_tile_ = has_next_tile_;
    if (has_tile_) {
      row_ = next_row();
      copy_rows(keys, 0);
    }
    commit_copies();
    if (has_tile_) look_up_next_tile();
  }

  __device__ void copy_values(Tile values) {
    if (has_tile_) copy_rows(values, kTileKeys);
    commit_copies();
  }

 private:
  __device__ void look_up_next_tile() {
    has_next_tile_ = true;
    while (has_next_tile_ && !segment_.has_tile()) has_next_tile_ = walk_.next(call_, segment_);
    if (!has_next_tile_) return;

    const Request& request = segment_.request;
    const int key = segment_.tile * kTileKeys + lane_id() % kTileKeys;
    segment_.step(call_);
    next_offset_ = kUnread;
    if (key < request.first_key || key >= request.length) return;
    const int entry = call_.page_size.divide(key);
    next_offset_ = key - entry * call_.page_size.value;
    next_page_ = {request.index, 0};
    if (call_.table.pages.data) {
      next_page_ = fetch_index(call_.table.pages,
                               request.index * call_.table.row_stride + request.first_entry + entry);
    }
  }

  // Lanes 0 to 15 find the rows of K, and the others those of V.
  __device__ const char* next_row() const {
    if (next_offset_ == kUnread) return nullptr;
    const int page = next_page_.get(call_.table.pages);
    if (page < 0 || page >= call_.table.page_count) return reinterpret_cast<const char*>(&kPoisonRow);
    const auto row_in = [&](const Rows<3>& cache) {
      return static_cast<const Cache*>(cache.data) + page * cache.stride[0] + next_offset_ * cache.stride[1] +
             kv_head_ * cache.stride[2];
    };
    return reinterpret_cast<const char*>(lane_id() < kTileKeys ? row_in(call_.k) : row_in(call_.v));
  }

  // Unread rows and the padding of the head become zeros, so that nothing there can reach a result.
  __device__ void copy_rows(Tile tile, int first_lane) const {
    constexpr int kLanesPerRow = Tile::kChunks < 8 ? Tile::kChunks : 8;  // A 128-byte line per request
    constexpr int kRowsPerCopy = kWarpSize / kLanesPerRow;
    const int first_chunk = lane_id() % kLanesPerRow;
#pragma unroll
    for (int i = 0; i < kTileKeys; i += kRowsPerCopy) {
      const int row = i + lane_id() / kLanesPerRow;
      const uint64_t start = from_lane(reinterpret_cast<uint64_t>(row_), first_lane + row);
      const int live_bytes = start ? call_.head_size * int{sizeof(Cache)} - first_chunk * 16 : 0;
#pragma unroll
      for (int byte = 0; byte < Tile::kChunks * 16; byte += kLanesPerRow * 16) {
        char* to = tile.chunk(row, first_chunk) + byte;
        const char* from = reinterpret_cast<const char*>(start + first_chunk * 16 + byte);
        if (sizeof(Cache) > 1 || call_.cache_is_aligned) {
          copy_async<16>(to, from, byte < live_bytes ? 16 : 0);
        } else {
          copy_async<8>(to, from, byte < live_bytes ? 8 : 0);
          copy_async<8>(to + 8, from + 8, byte + 8 < live_bytes ? 8 : 0);
        }
      }
    }
  }

  static constexpr int kUnread = -1;

  const DecodeCall& call_;
  Walk walk_;
  Segment segment_;
  int kv_head_;
  bool has_tile_ = false, has_next_tile_ = false;
  const char* row_ = nullptr;
  PendingIndex next_page_;
  int next_offset_ = kUnread;
};

}  // namespace decodeops::attention
