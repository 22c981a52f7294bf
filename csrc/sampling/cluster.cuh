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

constexpr int kMinThreads = 256, kMaxThreads = 1024;  // In a block
constexpr int kSlots = 1024;  // The bins of a histogram, and the most tokens in a list

// A count of tokens, or their weight in fixed point. Integer sums do not depend on their order.
using Amount = unsigned long long;

// The slots, and then a subtotal for each run of 32.
struct Board {
  unsigned long long slots[kSlots + kWarpSize];

  __device__ unsigned long long& operator[](int slot) { return slots[slot]; }
  __device__ static int subtotal(int run) { return kSlots + run; }
};

// A block's threads take turns at the slots.
template <class Visit>
__device__ inline void for_each_slot(int count, Visit visit) {
#pragma unroll 1
  for (int slot = threadIdx.x; slot < count; slot += blockDim.x) visit(slot);
}

// Where a running sum of slots reaches its goal.
struct Crossing {
  Amount goal, before, through;  // The sums without and with the slot
  int slot;
};

class Cluster {
 public:
  // Each pair of buffers alternates, so the barrier that publishes one also frees the other.
  struct alignas(16) Memory {
    Board posted[2];
    Rank list[kSlots];  // Tokens in order of rank. Every block has them all
    unsigned long long by_warp[2][2 * kWarpSize];
    unsigned long long inbox[2][kMaxClusterSize];  // Each block's part of a reduction
    Barrier landed[2];
    Settings settings;
  };

  // Of all the blocks that were launched together, or of the first alone. A block must have started before
  // another writes to it.
  __device__ explicit Cluster(int size = gridDim.y) : size_(size) {
    if (blocks() == 1) return;
    if (threadIdx.x < 2) memory().landed[threadIdx.x].init_unfenced(1), fence_barrier_init();
    meet_cluster();
  }

  __device__ static Memory& memory() { return at<Memory>(dynamic_shared()); }
  __device__ static Rank* list() { return memory().list; }
  __device__ int blocks() const { return size_; }
  __device__ static int block_size() { return blockDim.x; }

  // Within the block

  __device__ Rank best_in_block(Rank mine) { return reduce_in_block(mine, best_of_lanes); }

  // With the greatest of some floats, for the same barrier.
  __device__ Rank best_in_block(Rank mine, float& greatest) {
    auto* keys = reinterpret_cast<uint32_t*>(memory().by_warp[side(kLocalSide)] + kWarpSize);
    const uint32_t key = __reduce_max_sync(kAllLanes, key_of(greatest));
    if (lane_id() == 0) keys[threadIdx.x / kWarpSize] = key;
    mine = best_in_block(mine);
    greatest = value_of_key(__reduce_max_sync(kAllLanes, lane_id() < warp_count() ? keys[lane_id()] : 0));
    return mine;
  }

  __device__ Amount sum_in_block(Amount mine) {
    return reduce_in_block(mine, sum_lanes<1, kWarpSize, Amount>);
  }

  // The last shuffle tells the compiler that branches on the sums keep a warp together.
  __device__ float2 sum_in_block(float2 mine) {
    const auto sums = reduce_in_block(bits_as<unsigned long long>(mine), [](unsigned long long word) {
      const auto pair = bits_as<float2>(word);
      return bits_as<unsigned long long>(float2{sum_lanes(pair.x), sum_lanes(pair.y)});
    });
    return bits_as<float2>(from_lane(sums, 0));
  }

  // Fills the list with rank_at(slot) of `count` slots, best first. No two may be equal.
  template <class RankAt>
  __device__ void sort(int count, RankAt rank_at) {
    constexpr int kMostToCount = 256;
    if (count <= kMostToCount) {
      for_each_slot(count, [&](int slot) { outbox()[slot] = rank_at(slot); });
      sort_by_counting(count);
    } else {
      const int padded = 1 << (32 - __clz(count - 1));
      for_each_slot(padded, [&](int slot) { list()[slot] = slot < count ? rank_at(slot) : 0; });
      sort_bitonic(padded);
    }
  }

  // The first slot at which the amounts add up to `goal_of(their total)`, which is from 1 to that total.
  template <class AmountAt, class Goal>
  __device__ Crossing cross_in_block(int count, AmountAt amount_at, Goal goal_of) {
    const int runs = ceil_div(count, kWarpSize);
    fill_outbox(runs, [&](int slot) { return slot < count ? amount_at(slot) : 0; });
    __syncthreads();
    return cross(runs, [&](int slot) { return outbox()[slot]; }, goal_of);
  }

  // Across the cluster: each block fills its outbox, all post, and then any may read.

  __device__ Board& outbox() const { return memory().posted[side(kPostedSide)]; }

  __device__ void post() {
    blocks() == 1 ? __syncthreads() : sync_cluster();
    state_ = (state_ ^ kPostedSide) | kHasExchanged;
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

  __device__ uint2 sum(uint2 mine) {
    return bits_as<uint2>(reduce(bits_as<unsigned long long>(mine), [](unsigned long long word) {
      const auto pair = bits_as<uint2>(word);
      return bits_as<unsigned long long>(
          uint2{__reduce_add_sync(kAllLanes, pair.x), __reduce_add_sync(kAllLanes, pair.y)});
    }));
  }

  __device__ uint2 greatest(uint2 mine) {
    return bits_as<uint2>(reduce(bits_as<unsigned long long>(mine), [](unsigned long long word) {
      const auto pair = bits_as<uint2>(word);
      return bits_as<unsigned long long>(
          uint2{__reduce_max_sync(kAllLanes, pair.x), __reduce_max_sync(kAllLanes, pair.y)});
    }));
  }

  // As cross_in_block, for the sums of the blocks' outboxes.
  template <class Goal>
  __device__ Crossing cross_outboxes(Goal goal_of) {
    __syncthreads();
    fill_outbox(kSlots / kWarpSize, [&](int slot) { return outbox()[slot]; });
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
    return cross(kSlots / kWarpSize, sum_of_blocks, goal_of);
  }

  // Shared memory must outlast the other blocks' loads and stores.
  __device__ void disband() const {
    if (blocks() > 1 && state_ & kHasExchanged) meet_cluster();
  }

 private:
  __device__ void* next_local_buffer() {
    void* buffer = memory().by_warp[side(kLocalSide)];
    state_ ^= kLocalSide;
    return buffer;
  }

  // From the outbox to the list. Four lanes count the entries that beat one, which gives its place.
  __device__ void sort_by_counting(int count) {
    __syncthreads();
    for_each_slot(round_up(4 * count, kWarpSize), [&](int part) {
      const int slot = part / 4;
      const Rank mine = slot < count ? outbox()[slot] : 0;
      int place = 0;
#pragma unroll 8
      for (int other = part % 4; other < count; other += 4) place += outbox()[other] > mine;
      place = sum_lanes<1, 4>(place);
      if (slot < count && part % 4 == 0) list()[place] = mine;
    });
    __syncthreads();
  }

  // In place, for a power of two. Entries less than a warp apart meet by shuffles, without a barrier.
  __device__ static void sort_bitonic(int count) {
    __syncthreads();
#pragma unroll 1
    for (int run = 2; run <= count; run *= 2) {
#pragma unroll 1
      for (int distance = run / 2; distance >= kWarpSize; distance /= 2) {
        for_each_slot(count / 2, [&](int pair) {
          const int slot = 2 * pair - (pair & (distance - 1));
          const Rank first = list()[slot], second = list()[slot + distance];
          if ((first < second) == !(slot & run)) list()[slot] = second, list()[slot + distance] = first;
        });
        __syncthreads();
      }
#pragma unroll 1
      for (int first = warp_id() * kWarpSize; first < count; first += block_size()) {
        const int slot = first + lane_id();
        Rank mine = list()[slot];
#pragma unroll
        for (int lanes = kWarpSize / 2; lanes > 0; lanes /= 2) {
          if (lanes >= run) continue;
          const Rank other = __shfl_xor_sync(kAllLanes, mine, lanes);
          if ((!(slot & lanes) == !(slot & run)) == (other > mine)) mine = other;
        }
        list()[slot] = mine;
      }
      if (run >= kWarpSize) __syncthreads();
    }
  }

  template <class ReduceLanes>
  __device__ unsigned long long reduce_in_block(unsigned long long mine, ReduceLanes of_lanes) {
    return reduce_block(mine, 0ull, next_local_buffer(), of_lanes);
  }

  template <class ReduceLanes>
  __device__ unsigned long long reduce(unsigned long long mine, ReduceLanes of_lanes) {
    mine = reduce_in_block(mine, of_lanes);
    if (blocks() == 1) return mine;
    unsigned long long* inbox = memory().inbox[side(kInboxSide)];
    Barrier& landed = memory().landed[side(kInboxSide)];
    if (threadIdx.x == 0) arrive_expecting(landed, blocks() * sizeof(mine));
    if (static_cast<int>(threadIdx.x) < blocks())
      send_to_block(shared_address(inbox + blockIdx.y), threadIdx.x, mine, landed);
    landed.wait(side(kInboxPhase));
    state_ = (state_ + kInboxSide) | kHasExchanged;
    return of_lanes(lane_id() < blocks() ? inbox[lane_id()] : 0);
  }

  template <class AmountAt>
  __device__ void fill_outbox(int runs, AmountAt amount_at) {
    for_each_slot(runs * kWarpSize, [&](int slot) {
      const Amount subtotal = sum_lanes(outbox()[slot] = amount_at(slot));
      if (lane_id() == 0) outbox()[Board::subtotal(slot / kWarpSize)] = subtotal;
    });
  }

  // One warp looks through the subtotals and then through one run of slots, so it reads 64 of them in all.
  template <class Read, class Goal>
  __device__ Crossing cross(int runs, Read amount_at, Goal goal_of) {
    auto& crossing = at<Crossing>(next_local_buffer());
    if (threadIdx.x < kWarpSize) {
      const Amount subtotal = lane_id() < runs ? amount_at(Board::subtotal(lane_id())) : 0;
      const Amount through_run = inclusive_sum(subtotal),
                   goal = goal_of(from_lane(through_run, kWarpSize - 1));
      const int run = __popc(__ballot_sync(kAllLanes, through_run < goal)),
                slot = run * kWarpSize + lane_id();
      const Amount amount = amount_at(slot);
      const Amount through = from_lane(through_run - subtotal, run) + inclusive_sum(amount);
      if (through - amount < goal && goal <= through) crossing = {goal, through - amount, through, slot};
    }
    __syncthreads();
    return crossing;
  }

  // Bits of `state_`, which takes one register for all.
  static constexpr uint32_t kLocalSide = 1, kPostedSide = 2;
  static constexpr uint32_t kHasExchanged = 4;                 // Other blocks may still reach into this one
  static constexpr uint32_t kInboxSide = 8, kInboxPhase = 16;  // The low bits of a count of reductions
  __device__ int side(uint32_t bit) const { return (state_ & bit) != 0; }

  const int size_;
  uint32_t state_ = 0;
};

}  // namespace decodeops::sampling
