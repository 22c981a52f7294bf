// Passes over a summarised row by the cluster that shares it, and the launch that gives each row a cluster.
#pragma once

#include <algorithm>

#include "device/launch.cuh"
#include "sampling/cluster.cuh"
#include "sampling/tokens.cuh"

namespace decodeops::sampling {

// The grid is [row, block of its cluster].
inline LaunchShape row_launch(const FilterParams& params, const DeviceFacts& device) {
  const int tiles = ceil_div(params.columns, kTileTokens);
  int threads = 4 * kWarpSize;
  while (threads < kMaxThreads && threads < kWarpSize * tiles) threads *= 2;
  if (params.rows > device.clusters[kMaxClusterSize]) threads = std::min(threads, kMaxThreads / 2);
  int blocks = std::min(kMaxClusterSize, ceil_div(kWarpSize * tiles, threads));
  while (blocks > 1 && kMaxThreads / threads * device.clusters[blocks] < params.rows) --blocks;
  return {dim3(params.rows, blocks), threads,
          static_cast<int>(sizeof(Cluster::Memory) + threads * kLaneTokens * sizeof(float)), blocks};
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

  __device__ Tile load_tile(int number) const {
    Tile tile = {number};
    load_tokens<1>(tile.value, params_, tile.index(0));
    return tile;
  }

  __device__ void load_quad(float (&values)[kQuadSize], int quad) const {
    load_tokens<kQuadSize>(values, params_, quad * kQuadSize);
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

  // The row's tokens fall into a group for each thread of a block. Likely tokens often have close ids, so
  // neighbours are in different groups.
  __device__ float best_of_thread_group() const {
    const float* bests = summaries_.group_bests + first_tile() * kTileGroups;
    float best = -INFINITY;
#pragma unroll 4
    for (int i = threadIdx.x; i < tiles() * kTileGroups; i += Cluster::block_size())
      best = fmaxf(best, bests[i]);
    return best;
  }

  // The cluster's warps take turns at the tiles. One lane asks is_wanted(summary) of each, and the whole warp
  // calls visit(number) for those that are.
  template <class IsWanted, class Visit>
  __device__ void for_each_tile(IsWanted is_wanted, Visit visit) const {
    const int warps = Cluster::blocks() * warp_count();
#pragma unroll 1
    for (int first = threadIdx.x / kWarpSize * Cluster::blocks() + blockIdx.y; first < tiles();
         first += kWarpSize * warps) {
      const int mine = first + lane_id() * warps;
      uint32_t wanted = __ballot_sync(kAllLanes, mine < tiles() && is_wanted(summary(mine)));
#pragma unroll 1
      for (; wanted != 0; wanted &= wanted - 1) visit(first + __popc(~wanted & (wanted - 1)) * warps);
    }
  }

  // Calls visit(value, index) for this thread's tokens from rank `low` to rank `high`. They wait in shared
  // memory, so that the loop takes only as many turns as there are, and the tile holds no registers.
  template <class Visit>
  __device__ void for_each_between(Rank low, Rank high, Visit visit) const {
    const SharedAddress slots =
        shared_address(&Cluster::memory() + 1) + 4 * (threadIdx.x / kWarpSize * kTileTokens + lane_id());
    for_each_tile([&](const Summary& summary) { return summary.best >= value_of(low); },
                  [&](int number) {
                    const Tile tile = load_tile(number);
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
                      const int i = 31 - __clz(waiting);
                      waiting ^= 1 << i;
                      const float value = load_shared<float>(slots + 4 * kWarpSize * i);
                      if (reaches(value, tile.index(i), low) & !reaches(value, tile.index(i), high + 1))
                        visit(value, tile.index(i));
                    }
                  });
  }

 private:
  __device__ int tiles() const { return summaries_.per_row; }
  __device__ int64_t first_tile() const { return int64_t{blockIdx.x} * tiles(); }
  __device__ Summary summary(int number) const { return summaries_.tiles[first_tile() + number]; }

  const FilterParams& params_;
  const Summaries& summaries_;
};

}  // namespace decodeops::sampling
