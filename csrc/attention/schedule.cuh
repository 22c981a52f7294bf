// Divides the keys among the blocks, on the device.
//
// The requests' costs are laid end to end on a line, and worker w takes its w-th equal share. A share thus
// holds whole requests, and at its ends parts of others, which leave partial results to be merged. Every
// block works this out for itself from the lengths, so there is no plan to store or to wait for.
#pragma once

#include "attention/request.cuh"

namespace decodeops::attention {

// Costs are counted in tiles.
constexpr int kSegmentCost = 2;  // Finishing a request and starting the next
constexpr int kMinShare = 4;     // Smaller shares cost more to merge than they save

// Under batch_invariant, chunk c of a request always goes to split c mod fixed_splits, and shares take
// whole splits. The batch then decides only which block computes a split, and never what it adds up.
constexpr int kChunkTiles = 32;
constexpr int kMaxFixedSplits = 32;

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

// A lane's request, and its place on the line.
struct Placed {
  Request request = {};
  Extent extent = {0, 0, 1};
  int start = 0;

  __device__ int end() const { return start + extent.cost(); }
};

// A warp's way along the line, 32 requests at a time.
struct Line {
  int request = 0, position = 0;  // The next request, and where it starts
  int share = 0;                  // Known after the first place()

  // Starts at, or a little before, a worker's share.
  __device__ static Line near_share(const DecodeCall& call, int worker) {
    constexpr int kInFlight = 4;
    if (call.requests <= kWarpSize) return {};
    const int per_lane = ceil_div(call.requests, kWarpSize);
    int cost = 0;
    const int last = min(call.requests, (lane_id() + 1) * per_lane) - 1;
#pragma unroll 1
    for (int first = lane_id() * per_lane; first <= last; first += kInFlight) {
      PendingRequest pending[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i <= last) pending[i].fetch(call, first + i);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i <= last) cost += extent_of(call, pending[i].get(call, first + i)).cost();
      }
    }
    const int end = inclusive_sum(cost), share = share_of(call, end);
    const int lane = __popc(__ballot_sync(kAllLanes, end <= worker * share));
    return {lane * per_lane, from_lane(end - cost, lane), share};
  }

  __device__ Placed place(const DecodeCall& call) {
    Placed mine;
    if (request + lane_id() < call.requests) {
      mine.request = load_request(call, request + lane_id());
      mine.extent = extent_of(call, mine.request);
    }
    const int end = position + inclusive_sum(mine.extent.cost());
    mine.start = end - mine.extent.cost();
    if (share == 0) share = share_of(call, end);
    return mine;
  }

  __device__ void pass(const Placed& mine, int requests) {
    request += requests;
    position = from_lane(mine.end(), requests - 1);
  }

 private:
  __device__ static int share_of(const DecodeCall& call, int end) {
    // Nothing follows the last request, so its cost of finishing need not be shared out.
    const int total = max(0, from_lane(end, kWarpSize - 1) - (call.batch_invariant ? 0 : kSegmentCost));
    return max(call.workers.divide(total + call.workers.value - 1), kMinShare);
  }
};

// A worker has two scratch slots: for a request that it takes over, and for one that it hands on.
__device__ inline int worker_slot(int worker, bool starts_request) { return 2 * worker + starts_request; }

// The tiles of one request that one block attends to.
struct alignas(16) Segment {
  int first_tile, end_tile;
  int first_warp;  // The turns run on from the segment before, so all warps get as many tiles
  int slot;        // For the partial result, or kWhole
  Request request;
  int padding = 0;

  static constexpr int kWhole = -1;

  __device__ int first_tile_of(const DecodeCall& call, int warp) const {
    return first_tile + ((warp - first_warp) & (call.math_warps - 1));
  }
};

// Warps take turns at the tiles, and jump over the chunks of other splits.
__device__ inline int tile_after(const DecodeCall& call, int tile) {
  tile += call.math_warps;
  return (tile & (kChunkTiles - 1)) < call.math_warps ? tile + (call.fixed_splits - 1) * kChunkTiles : tile;
}

// A block's next segments, in shared memory. A load from global memory would queue behind every copy in
// flight, so the other warps learn all that they need from here.
struct Agenda {
  static constexpr int kCapacity = kMaxFixedSplits;

  Segment segments[kCapacity];
  int count;
  bool is_last;

  // By one warp.
  __device__ bool equals(const Agenda& other) const {
    bool same = count == other.count && is_last == other.is_last;
    if (same && lane_id() < count) {
      const auto* mine = reinterpret_cast<const int*>(&segments[lane_id()]);
      const auto* theirs = reinterpret_cast<const int*>(&other.segments[lane_id()]);
      for (size_t i = 0; i < sizeof(Segment) / sizeof(int); ++i) same &= mine[i] == theirs[i];
    }
    return !__any_sync(kAllLanes, !same);
  }

  // By one warp, a lane to a request.
  __device__ void fill(const DecodeCall& call, Line& line, int worker, int first_row) {
    const Placed mine = line.place(call);
    const Request& request = mine.request;
    const Extent& extent = mine.extent;
    const int share_end = (worker + 1) * line.share;
    const int begin = max(0, share_end - line.share - mine.start), end = share_end - mine.start;
    const bool takes_part = end > 0 && begin < extent.cost() && first_row < request.q_len * call.group.value;

    int listed, requests = kWarpSize;
    if (call.batch_invariant) {
      // A split belongs to the share that it starts in.
      const int first = ceil_div(begin, extent.part_cost);
      const int parts = takes_part ? min(extent.parts, ceil_div(end, extent.part_cost)) - first : 0;
      listed = inclusive_sum(parts);
      requests = __popc(__ballot_sync(kAllLanes, listed <= kCapacity));
      for (int i = 0; i < parts && listed <= kCapacity; ++i) {
        const int slot =
            extent.parts == 1 ? Segment::kWhole : request.index * call.slots_per_request + first + i;
        const int chunk = request.first_tile() / kChunkTiles + first + i;
        segments[listed - parts + i] = {chunk * kChunkTiles, request.end_tile(), 0, slot, request};
      }
    } else {
      const bool has_segment = takes_part && begin < extent.tiles;
      listed = __popc(__ballot_sync(kAllLanes, has_segment) << (kWarpSize - 1 - lane_id()));
      const int slot = begin == 0 && end >= extent.tiles ? Segment::kWhole : worker_slot(worker, begin == 0);
      const int origin = request.first_tile();
      if (has_segment) {
        segments[listed - 1] = {origin + begin, min(origin + end, request.end_tile()),
                                mine.start + begin - kSegmentCost * request.index, slot, request};
      }
    }
    line.pass(mine, requests);
    if (lane_id() == requests - 1) {
      count = listed;
      is_last = line.request >= call.requests || line.position >= share_end;
    }
  }
};

}  // namespace decodeops::attention
