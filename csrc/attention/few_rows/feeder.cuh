// Copies a warp's tiles from the cache to its ring in shared memory, ahead of the arithmetic.
#pragma once

#include "attention/row_finder.cuh"
#include "device/tile.cuh"

namespace decodeops::attention {

__device__ inline Turns own_tiles(const DecodeCall& call, const Segment& segment, int warp) {
  return {segment.first_tile + ((warp - segment.first_warp) & (call.step_tiles - 1)), segment.end_tile};
}

// A whole warp copies 16 rows of the cache to a swizzled tile.
template <int kRowBytes>
class RowCopier {
  using Tile = Swizzled<kRowBytes>;
  static constexpr int kLanesPerRow = Tile::kChunks < 8 ? Tile::kChunks : 8;  // A 128-byte line per request

 public:
  __device__ RowCopier()
      : first_row_(pinned(lane_id() / kLanesPerRow)),
        first_byte_(pinned(lane_id() % kLanesPerRow * 16)),
        target_(pinned(Tile::offset(lane_id() / kLanesPerRow, lane_id() % kLanesPerRow))) {}

  // The lanes from `first_lane` on hold the rows' addresses. What lies past `live_bytes` becomes zeros.
  template <int kPieceBytes = 16>
  __device__ void copy(SharedAddress tile, uint64_t address, int first_lane, int live_bytes) const {
    // Neighbouring lanes take neighbouring pieces, so that each request asks for whole sectors.
    constexpr int kStep = kLanesPerRow * kPieceBytes;
    const uint32_t first_byte = kPieceBytes == 16 ? first_byte_ : pinned(first_byte_) / 2;
    tile += kPieceBytes == 16 ? target_ : Tile::offset(first_row_, first_byte / 16) + first_byte % 16;
#pragma unroll
    for (int row = 0; row < kTileKeys; row += kWarpSize / kLanesPerRow) {
      const char* from =
          reinterpret_cast<const char*>(from_lane(address, first_row_ + first_lane + row) + first_byte);
#pragma unroll
      for (int byte = 0; byte < kRowBytes; byte += kStep) {
        (kPieceBytes == 16 ? stream_async
                           : copy_async<8>)(Tile::skip_chunks(Tile::skip_rows(tile, row), byte / 16),
                                            from + byte, int(first_byte) < live_bytes - byte);
      }
    }
  }

 private:
  const uint32_t first_row_, first_byte_, target_;
};

// Goes through the same tiles as the arithmetic does, but earlier, so the stream of copies runs on across
// the ends of requests.
template <class Cache, int kHeadSize>
class Feeder {
 public:
  __device__ Feeder(const DecodeCall& call, const Agenda& agenda, int warp, int kv_head)
      : call_(call),
        cache_(lane_id() < kTileKeys ? call.k : call.v, kv_head, sizeof(Cache)),
        finder_(call, agenda, warp, lane_id() % kTileKeys) {}

  __device__ void fetch_page() { finder_.fetch_page(); }

  // Starts on the next tile. Each copy commits a group even when the tiles have run out, so that the
  // arithmetic can always wait for a fixed number of groups.
  __device__ void copy_keys(SharedAddress keys) {
    has_tile_ = finder_.has_tile();
    if (has_tile_) {
      row_ = finder_.take([&](KeySlot slot) { return cache_.row(call_, slot, &kZeroRow); });
      copy_rows(keys, 0);
    }
    commit_copies();
  }

  __device__ void copy_values(SharedAddress values) {
    if (has_tile_) copy_rows(values, kTileKeys);
    commit_copies();
  }

 private:
  __device__ void copy_rows(SharedAddress tile, int first_lane) const {
    // FP8 rows need only be aligned to 8 bytes.
    const int bytes = call_.head_size * int{sizeof(Cache)};
    sizeof(Cache) > 1 || call_.cache_is_aligned ? copier_.template copy<16>(tile, row_, first_lane, bytes)
                                                : copier_.template copy<8>(tile, row_, first_lane, bytes);
  }

  const DecodeCall& call_;
  const HeadCache cache_;  // Lanes 0 to 15 find the rows of K, and the others those of V
  RowFinder<own_tiles> finder_;
  const RowCopier<kHeadSize * sizeof(Cache)> copier_;

  bool has_tile_ = false;
  uint64_t row_ = 0;
};

}  // namespace decodeops::attention
