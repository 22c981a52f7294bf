// Reductions, sorts and scans among the blocks that share a row: a cluster, which may be of one.
//
// Every method is collective, and gives all threads the same answer. So the blocks of a cluster take the same
// branches without a leader to tell them.
#pragma once

#include "core/gpu.h"
#include "device/block.cuh"
#include "sampling/rank.cuh"
#include "sampling/settings.cuh"

namespace decodeops::sampling {

constexpr int kMaxThreads = 1024;  // In a block. The number is always a power of two

// A count of tokens, or their weight in fixed point. Integer sums do not depend on their order.
using Amount = unsigned long long;

// A slot for each thread, and one for each warp.
struct Board {
  unsigned long long slots[kMaxThreads + kWarpSize];

  __device__ unsigned long long& operator[](int slot) { return slots[slot]; }
  __device__ static int of_warp(int warp) { return kMaxThreads + warp; }
};

// Where a running sum of slots reaches its goal.
struct Crossing {
  Amount goal, before, through;  // The sums without and with the slot
  int slot;
};

class Cluster {
 public:
  // Each pair of boards alternates, so the barrier that publishes one board also frees the other.
  struct alignas(16) Memory {
    Board local[2], posted[2];
    float4 inbox[2][kMaxClusterSize];  // A block's part of a reduction is in the first 8 bytes
    Settings settings;
  };

  // A block must have started before another writes to it.
  __device__ Cluster() {
    if (blocks() > 1) meet_cluster();
  }

  __device__ static Memory& memory() { return at<Memory>(dynamic_shared()); }
  __device__ static int blocks() { return gridDim.y; }
  __device__ static int block_size() { return blockDim.x; }

  // Within the block

  __device__ Board& share(unsigned long long mine) {
    Board& board = next_local_board();
    board[threadIdx.x] = mine;
    __syncthreads();
    return board;
  }

  __device__ Rank best_in_block(Rank mine) { return reduce_in_block(mine, best_of_lanes); }
  // With the greatest of some floats, for the same barrier.
  __device__ Rank best_in_block(Rank mine, float& greatest) {
    auto* keys = reinterpret_cast<uint32_t*>(&memory().local[side(kLocalSide)][kWarpSize]);
    const uint32_t key = __reduce_max_sync(kAllLanes, key_of(greatest));
    if (lane_id() == 0) keys[threadIdx.x / kWarpSize] = key;
    mine = best_in_block(mine);
    greatest = value_of_key(__reduce_max_sync(kAllLanes, lane_id() < warp_count() ? keys[lane_id()] : 0));
    return mine;
  }

  __device__ Amount sum_in_block(Amount mine) {
    return reduce_in_block(mine, sum_lanes<1, kWarpSize, Amount>);
  }

  // A bitonic sort of the first `count` threads' ranks, best first. The other threads must pass 0.
  __device__ Rank sort(Rank mine, int count) {
    const int thread = threadIdx.x;
    const bool takes_part = thread / kWarpSize * kWarpSize < 2 * (count - 1);
    for (int run = 2; run < 2 * count; run *= 2) {
      const auto meet = [&](Rank other, int distance) {
        const bool keeps_better = !(thread & distance) == !(thread & run);
        if (keeps_better == (other > mine)) mine = other;
      };
      int distance = run / 2;
#pragma unroll 1
      for (; distance >= kWarpSize; distance /= 2) meet(share(mine)[thread ^ distance], distance);
      if (!takes_part) continue;
#pragma unroll
      for (int lanes = kWarpSize / 2; lanes > 0; lanes /= 2) {
        if (lanes <= distance) meet(__shfl_xor_sync(kAllLanes, mine, lanes), lanes);
      }
    }
    return mine;
  }

  // The first thread at which the amounts add up to `goal_of(their total)`, which is from 1 to that total.
  template <class Goal>
  __device__ Crossing cross_in_block(Amount mine, Goal goal_of) {
    Board& board = next_local_board();
    write_with_subtotals(board, mine);
    __syncthreads();
    return cross([&](int slot) { return board[slot]; }, goal_of);
  }

  // Across the cluster: each block fills its outbox, all post, and then any may read.

  __device__ Board& outbox() const { return memory().posted[side(kPostedSide)]; }

  __device__ void post() {
    blocks() == 1 ? __syncthreads() : sync_cluster();
    state_ = (state_ ^ kPostedSide) | kIsBeingRead;
  }

  __device__ unsigned long long read(int block, int slot) const {
    const unsigned long long& posted = memory().posted[1 - side(kPostedSide)][slot];
    return blocks() == 1 ? posted : load_word_from_block(shared_address(&posted), block);
  }

  // Lane b gets block b's slot, and the other lanes 0.
  __device__ unsigned long long read_each(int slot) const {
    return lane_id() < blocks() ? read(lane_id(), slot) : 0;
  }

  __device__ Rank best(Rank mine) { return reduce(mine, best_of_lanes); }
  __device__ Amount sum(Amount mine) { return reduce(mine, sum_lanes<1, kWarpSize, Amount>); }

  __device__ float2 sum(float2 mine) {
    return bits_as<float2>(reduce(bits_as<unsigned long long>(mine), [](unsigned long long word) {
      const auto pair = bits_as<float2>(word);
      return bits_as<unsigned long long>(float2{sum_lanes(pair.x), sum_lanes(pair.y)});
    }));
  }

  // As cross_in_block, for the sums of the blocks' outboxes.
  template <class Goal>
  __device__ Crossing cross_outboxes(Goal goal_of) {
    __syncthreads();
    write_with_subtotals(outbox(), outbox()[threadIdx.x]);
    post();
    const auto sum_of_blocks = [&](int slot) {
      Amount parts[kMaxClusterSize], sum = 0;
#pragma unroll
      for (int block = 0; block < kMaxClusterSize; ++block)
        parts[block] = block < blocks() ? read(block, slot) : 0;
#pragma unroll
      for (const Amount part : parts) sum += part;
      return sum;
    };
    return cross(sum_of_blocks, goal_of);
  }

  // Shared memory must outlast its readers.
  __device__ void disband() const {
    if (blocks() > 1 && state_ & kIsBeingRead) meet_cluster();
  }

 private:
  __device__ Board& next_local_board() {
    state_ ^= kLocalSide;
    return memory().local[1 - side(kLocalSide)];
  }

  template <class ReduceLanes>
  __device__ unsigned long long reduce_in_block(unsigned long long mine, ReduceLanes of_lanes) {
    return reduce_block(mine, 0ull, &next_local_board(), of_lanes);
  }

  template <class ReduceLanes>
  __device__ unsigned long long reduce(unsigned long long mine, ReduceLanes of_lanes) {
    mine = reduce_in_block(mine, of_lanes);
    if (blocks() == 1) return mine;
    float4* inbox = memory().inbox[side(kPostedSide)];
    const auto halves = bits_as<float2>(mine);
    if (static_cast<int>(threadIdx.x) < blocks())
      store_to_block(shared_address(inbox + blockIdx.y), threadIdx.x, {halves.x, halves.y, 0, 0});
    post();
    state_ &= ~kIsBeingRead;
    return of_lanes(lane_id() < blocks() ? at<unsigned long long>(inbox + lane_id()) : 0);
  }

  __device__ static void write_with_subtotals(Board& board, Amount mine) {
    board[threadIdx.x] = mine;
    const Amount subtotal = sum_lanes(mine);
    if (lane_id() == 0) board[Board::of_warp(threadIdx.x / kWarpSize)] = subtotal;
  }

  // One warp looks through the subtotals and then through one warp's slots, so it reads 64 of them in all.
  template <class Read, class Goal>
  __device__ Crossing cross(Read amount_at, Goal goal_of) {
    auto& crossing = reinterpret_cast<Crossing&>(next_local_board());
    if (threadIdx.x < kWarpSize) {
      const Amount subtotal = lane_id() < warp_count() ? amount_at(Board::of_warp(lane_id())) : 0;
      const Amount through_warp = inclusive_sum(subtotal),
                   goal = goal_of(from_lane(through_warp, kWarpSize - 1));
      const int warp = __popc(__ballot_sync(kAllLanes, through_warp < goal)),
                slot = warp * kWarpSize + lane_id();
      const Amount amount = amount_at(slot);
      const Amount through = from_lane(through_warp - subtotal, warp) + inclusive_sum(amount);
      if (through - amount < goal && goal <= through) crossing = {goal, through - amount, through, slot};
    }
    __syncthreads();
    return crossing;
  }

  // Bits of `state_`, which takes one register for all three.
  static constexpr uint32_t kLocalSide = 1, kPostedSide = 2;
  static constexpr uint32_t kIsBeingRead = 4;  // Other blocks may still look at this one's last post
  __device__ int side(uint32_t bit) const { return (state_ & bit) != 0; }

  uint32_t state_ = 0;
};

}  // namespace decodeops::sampling
