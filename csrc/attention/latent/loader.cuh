// The warps that copy keys and queries to shared memory. Each has one tile of every step.
#pragma once

#include "attention/latent/queries.cuh"
#include "attention/row_finder.cuh"

namespace decodeops::attention::latent {

// Tiles past the segment's end are part of its last step, but are not read.
__device__ inline Turns every_step(const DecodeCall&, const Segment& segment, int warp) {
  return {segment.first_tile + warp, max(segment.end_tile, segment.first_tile + 1) + warp};
}

template <class Shared>
class Loader {
  static constexpr int kRows = Shared::kRows;

 public:
  __device__ Loader(const DecodeCall& call, Shared& ring, int first_row, int warp)
      : call_(call), ring_(ring), queries_(call, ring, first_row), warp_(warp) {}

  __device__ void run() {
    warm_parameters(call_);
    sync_warps();
    ring_.plan.for_each_agenda([&](const Agenda& agenda, int first) { load_segments(agenda, first); }, [] {});
  }

 private:
  // A segment's queries can follow only when the segment before is scored, so its first keys go ahead of
  // them.
  __device__ void load_segments(const Agenda& agenda, int first) {
    RowFinder<every_step> finder(call_, agenda, warp_, lane_id() % kTileKeys);
    const HeadCache cache(lane_id() < kTileKeys ? call_.k : call_.v, 0, sizeof(typename Shared::Cache));
    const int count = uniform(agenda.count);
    if (ring_.plan.is_guess(agenda)) wait_for_inputs();
    finder.fetch_page();
    if (count > 0) copy_queries(agenda.segments[0].request, first);
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      bool lacks_queries = i > 0;
      for_each_step(call_, agenda.segments[i], [&](int, bool) {
        copy_step(finder.take([&](KeySlot slot) { return cache.row(call_, slot, nullptr); }));
        if (lacks_queries) copy_queries(agenda.segments[i].request, first + i);
        lacks_queries = false;
      });
    }
  }

  __device__ void copy_queries(const Request& request, int number) const {
    ring_.queries_free.wait(~number & 1);
    queries_.copy(request);
    arrive_after_copies(ring_.queries_landed);
  }

  __device__ void copy_step(uint64_t row) {
    StepNotes<kRows>& notes = ring_.notes[position_.stage];
    notes.mixed.wait(position_.parity ^ 1);
    copy_rows<typename Shared::Latents::Tile>(ring_.latents(position_), row, kTileKeys);
    copy_rows<typename Shared::Ropes::Tile>(ring_.ropes(position_), row, 0);
    arrive_after_copies(notes.landed);
    position_.advance(call_);
  }

  template <class Tile>
  __device__ void copy_rows(SharedAddress step, uint64_t row_of_lane, int first_lane) const {
    constexpr int kLanesPerRow = std::min(Tile::kChunks, 8);  // A 128-byte line per request
    const uint32_t lane = pinned(lane_id());  // Or all that follows from it would stay in registers
    const int first_row = lane / kLanesPerRow, chunk = lane % kLanesPerRow;
    const SharedAddress target = step + Tile::offset(warp_ * kTileKeys + first_row, chunk);
#pragma unroll
    for (int row = 0; row < kTileKeys; row += kWarpSize / kLanesPerRow) {
      const auto* from = reinterpret_cast<const char*>(from_lane(row_of_lane, first_lane + first_row + row));
#pragma unroll
      for (int line = 0; line < Tile::kChunks / kLanesPerRow; ++line)
        stream_async(Tile::skip_rows(target, row) + 128 * line, from + 16 * chunk + 128 * line,
                     from != nullptr);
    }
  }

  const DecodeCall& call_;
  Shared& ring_;
  const QueryRows<Shared> queries_;
  const int warp_;
  RingPosition position_;
};

}  // namespace decodeops::attention::latent
