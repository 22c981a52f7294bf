// Chooses the wide kernel's shape.
#include <algorithm>

#include "gemv/wide/kernel.cuh"

namespace decodeops::gemv {
namespace {

constexpr int kPassColumns = 4096;  // Longer inputs go in passes, which bounds the scratch memory

class Planner {
 public:
  Planner(const Call& call, const WideFormat& format, const DeviceFacts& device)
      : format_(format), device_(device) {
    static_cast<Call&>(call_) = call;
    call_.sides.size_windows(kWindowUnits * format.unit_inputs);
    call_.slab_stages = 2;
  }

  WideCall plan() const {
    const int m = std::min(call_.m, kPassColumns / call_.columns_per_row());
    // The parts set the order of the sums, so under batch_invariant they are those of a single row.
    int fewest = 1, most = call_.most_splits(device_);
    if (call_.batch_invariant) fewest = most = cheapest(1, fewest, most).splits;
    WideCall best = cheapest(m, fewest, most);

    const bool is_paired = runs_in_pairs(best);
    for (WideCall deeper = best; ++deeper.slab_stages <= kMaxSlabStages; best = deeper) {
      if (is_paired ? !fits_twice(deeper) : shared_bytes(deeper) > device_.max_shared_bytes) break;
    }
    // A block that can have a multiprocessor to itself asks for enough memory to make sure of one.
    best.shared_bytes = std::max(shared_bytes(best), is_paired ? 0 : device_.solitary_shared_bytes());
    best.rings_offset = rings_offset(best);
    best.tile_bytes =
        int64_t{best.chunks} * (format_.unit_inputs / format_.stage_inputs) * format_.stage_bytes(best.bands);
    return best;
  }

 private:
  WideCall shaped(int m, int bands, int splits, int teams_log2) const {
    WideCall call = call_;
    call.m = m, call.bands = bands, call.splits = splits, call.teams_log2 = teams_log2;
    call.split_chunks = ceil_div(call.chunks, call.parts());
    call.tile_rows = 8 * bands / call.columns_per_row();
    call.column_tiles = ceil_div(m, call.tile_rows);
    return call;
  }

  WideCall cheapest(int m, int fewest_splits, int most_splits) const {
    WideCall best = shaped(m, format_.least_bands(), fewest_splits, 0);  // This one always fits
    for (int bands = format_.least_bands(); bands <= format_.most_bands(); bands *= 2) {
      if (bands > format_.least_bands() && 4 * bands / call_.columns_per_row() >= m) break;
      for (int splits = fewest_splits; splits <= most_splits; ++splits) {
        for (int teams_log2 = 0; teams_log2 <= (call_.batch_invariant ? 0 : 1); ++teams_log2) {
          const WideCall call = shaped(m, bands, splits, teams_log2);
          if (shared_bytes(call) <= device_.max_shared_bytes && cost(call) < cost(best)) best = call;
        }
      }
    }
    return best;
  }

  int rings_offset(const WideCall& call) const {
    const int slabs = call.slab_stages * format_.stage_bytes(call.bands) << call.teams_log2;
    const int inbox = round_up(call.bands, call.parts()) * kWideThreads * sizeof(float4);
    return std::max(slabs, inbox);
  }

  int shared_bytes(const WideCall& call) const {
    const int per_warp =
        format_.ring_stages(call.bands) * kUnitBytes + 2 * call.sides.window_bytes(kUnitRows);
    return rings_offset(call) + kWideWarps * per_warp + 2 * sizeof(SlabBarriers);
  }

  bool fits_twice(const WideCall& call) const {
    return format_.fits_twice(call.bands) && fit_together(shared_bytes(call), shared_bytes(call), device_);
  }

  int64_t blocks_in_turn(const WideCall& call) const {
    const int64_t tiles = int64_t{call.batches} * ceil_div(call.n, call.block_rows()) * call.column_tiles;
    return ceil_div<int64_t>(tiles, device_.clusters[call.splits]);
  }

  bool runs_in_pairs(const WideCall& call) const { return blocks_in_turn(call) > 1 && fits_twice(call); }

  // A rough time on an H200, in microseconds.
  float cost(const WideCall& call) const {
    const float unit = (0.7f + 0.07f * call.bands) * (call.teams_log2 ? 1.05f : 1);
    const float ends =
        1 + 0.06f * call.bands + (call.splits > 1 ? 0.5f + 0.025f * call.bands * call.parts() : 0);
    return blocks_in_turn(call) * (runs_in_pairs(call) ? 0.85f : 1) * (ends + call.split_chunks * unit);
  }

  WideCall call_ = {};
  const WideFormat& format_;
  const DeviceFacts& device_;
};

}  // namespace

WideCall plan_wide(const Call& call, const WideFormat& format, const DeviceFacts& device) {
  return Planner(call, format, device).plan();
}

}  // namespace decodeops::gemv
