// Copies a scorer's tile of each step from the cache to the ring, ahead of the arithmetic.
#pragma once

#include "attention/latent/ring.cuh"
#include "attention/row_finder.cuh"

namespace decodeops::attention::latent {

// A scorer has a tile in every step. Those past the segment's end are not read.
__device__ inline Turns every_step(const DecodeCall&, const Segment& segment, int warp) {
  return {segment.first_tile + warp, max(segment.end_tile, segment.first_tile + 1) + warp,
          min(segment.request.length, segment.end_tile * kTileKeys)};
}

template <class Cache, int kRows>
class Feeder {
  using Shared = Ring<Cache, kRows>;

 public:
  __device__ Feeder(const DecodeCall& call, Shared& ring, RingPosition start, const Agenda& agenda, int warp)
      : call_(call), ring_(ring), position_(start), finder_(call, agenda, warp, 0), warp_(warp) {}

  __device__ void fetch_page() { finder_.fetch_page(); }

  // Commits a group even when the steps have run out, so that the arithmetic can wait for a fixed number.
  __device__ void copy_step() {
    if (uniform(finder_.has_tile())) {
      const uint64_t row = finder_.take_row();
      ring_.notes[position_.stage].mixed.wait(position_.parity ^ 1);
      copy_rows<typename Shared::Latents::Tile>(ring_.latents(position_), row, kTileKeys);
      copy_rows<typename Shared::Ropes::Tile>(ring_.ropes(position_), row, 0);
      position_.advance(call_);
    }
    commit_copies();
  }

 private:
  // Whole tiles can be missing, and all blocks would queue for the row of zeros. So it is not really read.
  template <class Tile>
  __device__ void copy_rows(SharedAddress step, uint64_t row_of_lane, int first_lane) const {
    constexpr int kLanesPerRow = std::min(Tile::kChunks, 8);  // A 128-byte line per request
    const uint32_t lane = pinned(lane_id());  // Or all that follows from it would stay in registers
    const int first_row = lane / kLanesPerRow, chunk = lane % kLanesPerRow;
    const SharedAddress target = step + Tile::offset(warp_ * kTileKeys + first_row, chunk);
#pragma unroll
    for (int row = 0; row < kTileKeys; row += kWarpSize / kLanesPerRow) {
      const auto* from = reinterpret_cast<const char*>(from_lane(row_of_lane, first_lane + first_row + row));
      const bool is_live = from != reinterpret_cast<const char*>(&kZeroRow);
#pragma unroll
      for (int line = 0; line < Tile::kChunks / kLanesPerRow; ++line)
        stream_async(Tile::skip_rows(target, row) + 128 * line, from + 16 * chunk + 128 * line, is_live);
    }
  }

  const DecodeCall& call_;
  Shared& ring_;
  RingPosition position_;
  RowFinder<Cache, every_step> finder_;
  const int warp_;
};

}  // namespace decodeops::attention::latent
