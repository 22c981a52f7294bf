// Divides the keys among the blocks, on the device.
//
// The requests' costs are laid end to end, and worker w takes the w-th equal share of that line. A share
// thus holds whole requests, and at its ends parts of others, which leave partial results to be merged.
// Every warp works this out for itself from the lengths, so there is no plan to store or to wait for.
#pragma once

#include "attention/request.cuh"

namespace decodeops::attention {

// Costs are counted in tiles.
constexpr int kSegmentCost = 4;  // Loading queries and writing results
constexpr int kMinShare = 4;     // Smaller shares cost more to merge than they save

// Under batch_invariant, chunk c of a request always goes to split c mod fixed_splits, and shares take
// whole splits. The batch then decides only which block computes a split, and never what it adds up.
constexpr int kChunkTiles = 32;

struct Extent {
  int tiles;  // At least 1, so that somebody writes an empty request's result
  int parts;  // Splits that have keys, under batch_invariant
  int part_cost;

  __device__ int cost() const { return parts * part_cost; }
};

__device__ inline Extent extent_of(const DecodeCall& call, const Request& request) {
  const int first = request.first_tile(), tiles = max(1, request.end_tile() - first);
  if (!call.batch_invariant) return {tiles, 1, tiles + kSegmentCost};
  const int parts = min(call.fixed_splits, (first + tiles - 1) / kChunkTiles - first / kChunkTiles + 1);
  return {tiles, parts, ceil_div(tiles, parts) + kSegmentCost};
}

struct Share {
  int request;  // Where it starts; `call.requests` if nothing is left for this worker
  int offset;   // Within that request's cost
  int64_t cost;
};

// A 32-way search by the whole warp.
__device__ inline Share find_share(const DecodeCall& call, int worker) {
  int first = 0, count = call.requests;
  int64_t share = 0, target = 0;
  do {
    const int per_lane = ceil_div(count, kWarpSize);
    int64_t cost = 0;
#pragma unroll 1
    for (int i = lane_id() * per_lane; i < min(count, (lane_id() + 1) * per_lane); ++i) {
      cost += extent_of(call, load_request(call, first + i)).cost();
    }
    const int64_t end = inclusive_sum(cost);
    if (share == 0) {
      share = max(ceil_div<int64_t>(from_lane(end, kWarpSize - 1), call.workers), int64_t{kMinShare});
      target = worker * share;
    }
    const int lane = __popc(__ballot_sync(kAllLanes, end <= target));
    if (lane == kWarpSize) return {call.requests, 0, share};
    target -= from_lane(end - cost, lane);
    first += lane * per_lane;
    count = min(per_lane, count - lane * per_lane);
  } while (count > 1);
  return {first, static_cast<int>(target), share};
}

// A worker has two scratch slots: for a request that it takes over, and for one that it hands on.
__device__ inline int worker_slot(int worker, bool starts_request) { return 2 * worker + starts_request; }

// The tiles of one request that one block attends to, as one of its warps sees them.
struct Segment {
  Request request;
  int tile = 0;  // This warp's next
  int end_tile = 0;
  int slot;  // For the partial result, or kWhole

  static constexpr int kWhole = -1;

  __device__ bool has_tile() const { return tile < end_tile; }

  __device__ void step(const DecodeCall& call) {
    tile += warp_count();
    if (call.batch_invariant && tile % kChunkTiles < warp_count())
      tile += (call.fixed_splits - 1) * kChunkTiles;
  }
};

// Walks a share, one segment at a time.
class Walk {
 public:
  __device__ Walk(const Share& share, int worker, int warp, int first_row)
      : left_(share), worker_(worker), warp_(warp), first_row_(first_row) {}

  __device__ bool next(const DecodeCall& call, Segment& segment) {
    while (left_.cost > 0 && left_.request < call.requests) {
      segment.request = load_request(call, left_.request);
      const Extent extent = extent_of(call, segment.request);
      const bool found =
          call.batch_invariant ? take_split(call, extent, segment) : take_range(extent, segment);
      if (left_.offset >= extent.cost()) {
        ++left_.request;
        left_.offset = 0;
      }
      if (found && first_row_ < segment.request.q_len * call.group.value) return true;
    }
    segment.end_tile = 0;
    return false;
  }

 private:
  __device__ void move_to(int offset) {
    left_.cost -= offset - left_.offset;
    left_.offset = offset;
  }

  __device__ bool take_range(const Extent& extent, Segment& segment) {
    const int begin = left_.offset, first_tile = segment.request.first_tile();
    const int end = static_cast<int>(min(begin + left_.cost, int64_t{extent.cost()}));
    // Rotating the warps spreads a run of short requests over all of their rings.
    segment.tile = first_tile + begin + ((warp_ + static_cast<int>(left_.cost)) & (warp_count() - 1));
    segment.end_tile = min(first_tile + end, segment.request.end_tile());
    segment.slot = begin == 0 && end >= extent.tiles ? Segment::kWhole : worker_slot(worker_, begin == 0);
    move_to(end);
    return begin < extent.tiles;
  }

  // A split belongs to the share that it starts in.
  __device__ bool take_split(const DecodeCall& call, const Extent& extent, Segment& segment) {
    const int part = ceil_div(left_.offset, extent.part_cost), first_tile = segment.request.first_tile();
    move_to(part * extent.part_cost);
    if (part == extent.parts || left_.cost <= 0) return false;
    segment.tile = (first_tile / kChunkTiles + part) * kChunkTiles + warp_;
    while (segment.tile < first_tile) segment.step(call);
    segment.end_tile = segment.request.end_tile();
    segment.slot = extent.parts == 1 ? Segment::kWhole : left_.request * call.slots_per_request + part;
    move_to((part + 1) * extent.part_cost);
    return true;
  }

  Share left_;
  int worker_, warp_, first_row_;
};

}  // namespace decodeops::attention
