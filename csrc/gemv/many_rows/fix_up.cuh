// Adds up the parts of a tile whose K is shared: first among a block's consumers (sliced-K), and then among a
// cluster's blocks (split-K).
//
// Both times they take turns at the tile's chunks, each 16 of the MMA's columns. Each hands its sums
// to a chunk's owner, which adds them in the order of K. Such a tile is a block's last, so the sums take the
// place of the stages.
#pragma once

#include "gemv/many_rows/block.cuh"

namespace decodeops::gemv {

// Where some of a tile's chunks start.
struct Chunks {
  int first = 0, step = kChunkWidth;

  __device__ int operator[](int i) const { return first + i * step; }
  __device__ Chunks share(int turn, int parts) const { return {(*this)[turn], step * parts}; }
};

class FixUp : protected ManyRowsBlock {
 public:
  __device__ FixUp(const MainloopCall& call, MainloopShared& shared, bool has_experts, int consumer,
                   bool is_swapped)
      : ManyRowsBlock(call, shared, has_experts, consumer, !has_experts),
        is_swapped_(is_swapped),
        consumer_(consumer),
        group_(consumer >> slices_ / 2) {}

 protected:
  __device__ static uint32_t consumer_thread() { return thread_afresh() % kWarpgroupThreads; }
  __device__ void sync_consumer() const { sync_group(1 + consumer_, kWarpgroupThreads); }
  __device__ void sync_consumers() const { sync_group(kAllConsumers, call_.consumer_warps * kWarpSize); }

  __device__ int width_of(const Tile& tile) const { return is_swapped_ ? tile.rows : tile.columns; }

  __device__ Chunks own_chunks(const Tile& tile) const {
    const Chunks chunks = Chunks().share(slice_, slices_);
    return tile.is_split ? chunks.share(turn_of(blockIdx.y), scheduler_.splits.value) : chunks;
  }

  // Leaves the totals of own_chunks() at the start of `sums`.
  template <int kN8>
  __device__ void add_parts(float (&sums)[kN8][4], const Tile& tile) const {
    if (tile.is_split) arrive_at_cluster();  // This thread has done with the stages
    if (slices_ > 1) add_slices(sums, tile);
    if (tile.is_split) add_splits(sums, tile);
  }

 private:
  static constexpr int kAllConsumers = 5;  // A barrier's id, after those of each consumer

  // In this order ptxas puts a total in the other bank of registers than the accumulator that is added to it.
  __device__ static float4 as_part(const float (&four)[4]) { return {four[1], four[0], four[3], four[2]}; }

  // The consumers start with different blocks, so that all have work where the chunks are few.
  __device__ int turn_of(int block) const {
    return block + consumer_ - scheduler_.splits.divide(block + consumer_) * scheduler_.splits.value;
  }

  __device__ SharedAddress parts_of(int consumer) const {
    return first_stage_ + consumer * call_.parts_bytes + consumer_thread() * sizeof(float4);
  }

  template <int kN8>
  __device__ void add_slices(float (&sums)[kN8][4], const Tile& tile) const {
    const SharedAddress own = parts_of(consumer_);
    sync_consumers();
#pragma unroll
    for (int j = 0; j < kN8; ++j) {
      if (j / 2 * kChunkWidth < width_of(tile)) store_shared(own + j * kPartBytes / 2, as_part(sums[j]));
    }
    sync_consumers();
    gather(sums, tile, Chunks().share(slice_, slices_), slices_,
           own + slice_ * (kPartBytes - call_.parts_bytes), call_.parts_bytes);
  }

  template <int kN8>
  __device__ void add_splits(float (&sums)[kN8][4], const Tile& tile) const {
    const int splits = scheduler_.splits.value, own = blockIdx.y;
    const Chunks chunks = Chunks().share(slice_, slices_);
    Barrier& landed = shared_.parts_landed[consumer_];
    const SharedAddress parts = parts_of(consumer_) + call_.slice_bytes;
    SharedAddress to = parts + own * kPartBytes;
    int owner = own - turn_of(own), bytes = 0;
    wait_for_cluster();
#pragma unroll
    for (int i = 0, turn = 0; i < kN8 / 2; ++i) {
      if (chunks[i] >= width_of(tile)) break;
      const int block = owner + turn + (owner + turn < 0 ? splits : owner + turn >= splits ? -splits : 0);
      for (int half = 0; half < 2; ++half) {
        const auto part = as_part(sums[2 * i + half]);
        block == own ? store_shared(to + half * kPartBytes / 2, part)
                     : send_to_block(to + half * kPartBytes / 2, block, part, landed);
      }
      if (block == own) bytes += (splits - 1) * kPartBytes;
      if (++turn == splits) turn = 0, to += splits * kPartBytes;
    }
    if (consumer_thread() == 0) arrive_expecting(landed, bytes);
    landed.wait(0);
    gather(sums, tile, own_chunks(tile), splits, parts, kPartBytes);
  }

  // A chunk's parts lie `pitch` apart.
  template <int kN8>
  __device__ void gather(float (&sums)[kN8][4], const Tile& tile, Chunks chunks, int parts,
                         SharedAddress first, int pitch) const {
#pragma unroll
    for (int i = 0; i < kN8 / 4; ++i, first += parts * kPartBytes) {
      if (chunks[i] >= width_of(tile)) break;
      const auto add = [&](int part) {
        for (int half = 0; half < 2; ++half) {
          const auto four = load_shared<float4>(first + part * pitch + half * kPartBytes / 2);
          add_quad(sums[2 * i + half], 0, {four.y, four.x, four.w, four.z});
        }
      };
      for (int j = 0; j < 8; ++j) sums[2 * i + j / 4][j % 4] = -0.0f;
      add(0), add(1);
#pragma unroll 1
      for (int part = 2; part < parts; ++part) add(part);
    }
  }

 protected:
  const bool is_swapped_;  // Known when compiling
  const int consumer_;
  const int group_;  // Which 64 of the MMA's rows it has
};

}  // namespace decodeops::gemv
