// What all of a block's warps share: the ring, the order of its stages, and the exchanges with other blocks.
#pragma once

#include "device/resident.cuh"
#include "layers/plan.cuh"

namespace decodeops::layers {

__device__ inline int block_id() { return blockIdx.y; }
__device__ inline Shared& shared() { return at<Shared>(dynamic_shared()); }
__device__ inline void sync_math_warps() { wait_at_group(1, kMathWarps * kWarpSize); }

__device__ inline void await(Barrier& barrier, int parity) {
  wait_until([&] { return has_ended(barrier, parity); });
}

// A warp's place in the ring, of whose stages it visits every kStep-th. The ring's length is even, so a stage
// always belongs to the same team.
template <int kStep>
class Ring {
 public:
  __device__ Ring(const Step& step, int first) : step_(step), stage_(first), turn_(first) {}

  __device__ int stage() const { return stage_; }
  __device__ int phase() const { return phase_; }
  __device__ SharedAddress address() const { return address_of(stage_); }
  __device__ SharedAddress address_of(int stage) const {
    return shared_address(dynamic_shared()) + step_.ring_offset + stage * step_.stage_bytes;
  }

  __device__ void advance(int stages = kStep) {
    stage_ += stages;
    if (stage_ >= step_.stages) stage_ -= step_.stages, phase_ ^= 1;
  }

  __device__ bool is_next() const { return turn_ == 0; }

  // Of the block's next `count` stages, the first that is this team's.
  __device__ int first_of(int count) {
    const int first = turn_;
    turn_ = (turn_ + count) & 1;
    return first;
  }

  // Every lane arrives for itself. An arrival can overtake loads that are queued behind polls, and TMA could
  // then overwrite what they have yet to read. So its address depends on a value `after` them.
  __device__ void arrive_at(Barrier& barrier, int count, float after) const {
    arrive_times((&barrier)[bits_as<int>(after) & step_.stages & 1], count);
  }

  // A math warp counts twice, since the other team does not read the stage.
  __device__ void hand_on(float after = 0) { arrive_at(shared().used[stage_], kTeams, after), advance(); }
  __device__ void release(float after = 0) { arrive_at(shared().empty[stage_], 1, after), advance(); }

 private:
  const Step& step_;
  int stage_, phase_ = 0, turn_;
};

using TeamRing = Ring<kTeams>;

// A block's tiles that have the same inputs. Their stages come in passes along K. A pass has the next two
// segments, or the last one, of each tile in turn, so that a team keeps the same inputs throughout.
struct Sweep {
  int token, first_tile, tiles;
};

__device__ inline int first_tile_of_block(const Product& product) {
  return product.first_tile + block_id() * product.block_step;
}

// Unless the product's tiles end before that.
__device__ inline int tiles_of_block(const Product& product) {
  return product.block_tiles - (block_id() >= product.full_blocks);
}

// A block has several sweeps only with experts.
template <bool kMayBeRouted = true, class Visit>
__device__ inline void for_each_sweep(const Product& product, Visit visit) {
#pragma unroll 1
  for (int done = 0;;) {
    const int tile = first_tile_of_block(product) + done, left = tiles_of_block(product) - done;
    if (left <= 0 || uint32_t(tile) >= uint32_t(product.all_tiles)) return;
    const int token = product.tiles.divide(tile), first = tile - token * product.tiles.value;
    const int tiles = min(min(left, product.tiles.value - first), product.sweep_tiles);
    visit(Sweep{token, first, tiles});
    if (!kMayBeRouted) return;
    done += tiles;
  }
}

// 1 if the pass that starts at this segment has two.
__device__ inline int pass_shift(const Product& product, int segment) {
  return segment + 1 < product.segments;
}

// An item's keys are followed by a stage for each team's results.
__device__ inline int key_stages(const Step& step, const Item& item) {
  const bool is_wide = step.padded_head_size * bytes_of(step.attention.k.dtype) > 128;
  const uint32_t tiles = attention::uniform(item.key_tiles());
  return is_wide ? ceil_div<uint32_t>(tiles, key_tiles_per_stage(256))
                 : ceil_div<uint32_t>(tiles, key_tiles_per_stage(128));
}

template <class Visit>
__device__ inline void for_each_item(Visit visit) {
  await(shared().scheduled, 0);
#pragma unroll 1
  for (const Item* item = shared().items; attention::uniform(item->rows) > 0; ++item) visit(*item);
}

// There is no barrier between blocks. A chunk's first word is kMissing until it is written, and its readers
// poll the chunk itself. That word is NaN in every format, so any other NaN can stand in for it.
constexpr uint32_t kMissing = ~0u;

__device__ inline void publish(uint4* to, uint4 chunk) {
  if (chunk.x == kMissing) chunk.x = 0x7FFFFFFF;
  store_relaxed(to, chunk);
}

// By a whole warp, until the chunks that are missing have come from address_of(i).
template <int kCount, class AddressOf>
__device__ inline void poll(uint4 (&chunks)[kCount], AddressOf address_of) {
  wait_until([&] {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (chunks[i].x == kMissing) chunks[i] = load_relaxed(address_of(i));
    }
    uint32_t highest = 0;
#pragma unroll
    for (const uint4& chunk : chunks) highest = max(highest, chunk.x);
    return highest != kMissing;
  });
}

// A lane waits for its first `count` chunks, which lie `step` apart. The others are zeros.
template <int kCount>
__device__ inline void receive(uint4 (&chunks)[kCount], const uint4* from, int step, int count) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) chunks[i] = {i < count ? kMissing : 0, 0, 0, 0};
  poll(chunks, [&](int i) { return from + i * step; });
}

// Two neighbouring lanes each hold four values of a chunk.
__device__ inline uint4 join_halves(uint2 own) {
  return {own.x, own.y, __shfl_xor_sync(kAllLanes, own.x, 1), __shfl_xor_sync(kAllLanes, own.y, 1)};
}

// Four lanes that lie `step` apart each hold a word of it.
__device__ inline uint4 join_quarters(uint32_t own, int step) {
  const auto of = [&](int i) { return __shfl_xor_sync(kAllLanes, own, i * step); };
  return {own, of(1), of(2), of(3)};
}

__device__ inline uint4 arranged(uint4 values, bool is_shuffled) {
  return is_shuffled ? gemv::shuffled(values, gemv::Shuffle::pairs) : values;
}

}  // namespace decodeops::layers
