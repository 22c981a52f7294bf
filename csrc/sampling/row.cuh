// Passes over a summarised row by the cluster that shares it, and the launch that gives each row a cluster.
#pragma once

#include <algorithm>

#include "device/launch.cuh"
#include "sampling/cluster.cuh"
#include "sampling/tokens.cuh"

namespace decodeops::sampling {

// A block's shared memory goes on with a place for each token of each warp's tile.
__device__ inline float* staging_area() { return reinterpret_cast<float*>(&Cluster::memory() + 1); }

// The grid is [row, block of its cluster]. Larger clusters shorten a row's passes, but need more waves. This
// takes the shape of least time, counted in visits to a tile, if a row takes about so many `passes`.
inline LaunchShape row_launch(const FilterParams& params, float passes, const DeviceFacts& device) {
  const int tiles = ceil_div(params.columns, kTileTokens);
  LaunchShape best;
  float least_time = INFINITY;
  for (int threads = kMinThreads; threads <= kMaxThreads; threads *= 2) {
    const int shared_bytes = sizeof(Cluster::Memory) + threads * kLaneTokens * sizeof(float);
    const int per_multiprocessor = std::min(kMaxThreads / threads, device.max_shared_bytes / shared_bytes);
    // Barriers, reductions and sorts, as timed on an H200. Small blocks take more turns, and large ones more
    // warps.
    const float overhead = threads < 512 ? 5.7f : threads == 512 ? 5 : 8.5f;
    for (int blocks = 1; blocks <= kMaxClusterSize; ++blocks) {
      const int at_once = per_multiprocessor * device.clusters[blocks];
      if (at_once == 0) continue;
      // A pass waits both for the warp with the most tiles and for the block's bytes.
      const float tiles_per_warp = static_cast<float>(tiles) / (blocks * threads / kWarpSize);
      const float pass = (tiles_per_warp + std::ceil(tiles_per_warp)) / 2;
      // Blocks repeat each other's work on the summaries, which costs time where they share a multiprocessor.
      const int neighbours = std::min(per_multiprocessor, ceil_div(params.rows, device.clusters[blocks])) - 1;
      const float fixed = overhead * (1 + 0.25f * neighbours) + 0.1f * blocks;
      // A last wave that is not full costs less than a full one, but more than its share.
      const float share = std::max(1.0f, static_cast<float>(params.rows) / at_once);
      const float time = (share + std::ceil(share)) / 2 * (fixed + passes * pass);
      if (time < least_time)
        least_time = time, best = {dim3(params.rows, blocks), threads, shared_bytes, blocks};
    }
  }
  return best;
}

// Drops the warps that a pass can do without in the same number of turns. Each tile's summary keeps its
// thread.
inline void drop_spare_warps(LaunchShape& shape, const FilterParams& params) {
  const int tiles = ceil_div(params.columns, kTileTokens), of_block = ceil_div(tiles, shape.cluster_size);
  const int turns = ceil_div(of_block, shape.threads / kWarpSize);
  const int warps =
      std::max({ceil_div(of_block, turns), ceil_div(tiles, kWarpSize), kMinThreads / kWarpSize});
  shape.threads = std::min(shape.threads, warps * kWarpSize);
}

// A lane's tokens of a tile. They are a warp apart, so loads and stores coalesce at any alignment.
struct Tile {
  int number;
  float value[kLaneTokens] = {};

  __device__ int index(int i) const { return number * kTileTokens + i * kWarpSize + lane_id(); }
};

class Row {
 public:
  __device__ Row(const FilterParams& params, const Summaries& summaries)
      : params_(params), summaries_(summaries) {}

  __device__ int size() const { return params_.columns; }
  __device__ float operator[](int index) const {
    return load_float(row_at(params_.values, blockIdx.x), index, params_.values.dtype);
  }

  __device__ void load_quad(float (&values)[kQuadSize], int quad) const {
    load_tokens<kQuadSize>(values, params_, quad * kQuadSize);
  }

  // For a token of its tile's finalist.
  __device__ Rank rank_of_finalist(uint32_t index) const {
    return rank_of(tiles_[index / kTileTokens].values[index % kQuadSize], index);
  }

  // Each block sees all the summaries, which spares an exchange. Calls visit(summary, tile's number).
  template <class Visit>
  __device__ void for_each_summary(Visit visit) const {
#pragma unroll 1
    for (int number = threadIdx.x; number < tiles(); number += Cluster::block_size())
      visit(summary(number), number);
  }

  // The row's best value, with the number of the first tile that has it in place of an index.
  __device__ Rank best_tile(Cluster& cluster) const {
    Rank best = 0;
    for_each_summary(
        [&](const Summary& summary, int number) { best = max(best, rank_of_any(summary.best, number)); });
    return cluster.best_in_block(best);
  }

  // The best value in one of so many groups of tokens. Likely tokens often have close ids, so neighbouring
  // quads are in different groups.
  __device__ float best_of_group(int group, int groups) const {
    const float* bests = summaries_.group_bests + first_tile() * kTileGroups;
    float best = -INFINITY;
#pragma unroll 8
    for (int i = group; i < tiles() * kTileGroups; i += groups) best = fmaxf(best, bests[i]);
    return best;
  }

  // The cluster's warps take turns at the tiles. One lane asks is_wanted(summary) of each, and the whole warp
  // calls visit(number, the next one's or -1) for those that are. The last come first, since the first kernel
  // has left them in L2.
  template <class IsWanted, class Visit>
  __device__ void for_each_tile(IsWanted is_wanted, Visit visit) const {
    const int warps = int(gridDim.y) * warp_count();
#pragma unroll 1
    for (int first = warp_ * int(gridDim.y) + blockIdx.y; first < tiles(); first += kWarpSize * warps) {
      const int mine = first + lane_id() * warps;
      uint32_t wanted = __ballot_sync(kAllLanes, mine < tiles() && is_wanted(summary(mine)));
#pragma unroll 1
      while (wanted != 0) {
        const int turn = 31 - __clz(wanted);
        wanted ^= 1u << turn;
        visit(first + turn * warps, wanted != 0 ? first + (31 - __clz(wanted)) * warps : -1);
      }
    }
  }

  // Calls visit(tile) for this warp's tiles that have a value as great as the floor's.
  template <class Visit>
  __device__ void for_each_tile_from(Rank floor, Visit visit) const {
    for_each_tile([&](const Summary& summary) { return summary.best >= value_of(floor); },
                  [&](int number, int next) {
                    if (next >= 0) prefetch_tile(params_, next);
                    Tile tile = {number};
                    load_tokens<1>(tile.value, params_, tile.index(0));
                    visit(tile);
                  });
  }

  // Calls visit(value, index) for this thread's tokens from rank `low` to rank `high`. They wait in shared
  // memory, so that the loop takes only as many turns as there are, and the tile holds no registers.
  template <class Visit>
  __device__ void for_each_between(Rank low, Rank high, Visit visit) const {
    const SharedAddress slots = shared_address(staging_area() + warp_ * kTileTokens + lane_id());
    for_each_tile_from(low, [&](const Tile& tile) {
      uint32_t waiting = 0;
#pragma unroll
      for (int i = 0; i < kLaneTokens; ++i) {
        if (tile.value[i] >= value_of(low) && tile.value[i] <= value_of(high)) {
          store_shared(slots + 4 * kWarpSize * i, tile.value[i]);
          waiting |= 1 << i;
        }
      }
#pragma unroll 1
      while (waiting != 0) {
        const int i = 31 - __clz(waiting), index = tile.index(i);
        waiting ^= 1 << i;
        const float value = load_shared<float>(slots + 4 * kWarpSize * i);
        if (reaches(value, index, low) & !reaches(value, index, high + 1)) visit(value, index);
      }
    });
  }

 private:
  __device__ int tiles() const { return summaries_.per_row; }
  __device__ int64_t first_tile() const { return int64_t{blockIdx.x} * tiles(); }
  __device__ Summary summary(int number) const { return tiles_[number]; }

  const FilterParams& params_;
  const Summaries& summaries_;
  const Summary* tiles_ = summaries_.tiles + first_tile();
  const int warp_ = warp_id();
};

}  // namespace decodeops::sampling
