// A thread's share of a row of logits or probabilities, and the launch that deals the shares out.
#pragma once

#include <algorithm>

#include "device/launch.cuh"
#include "device/memory.cuh"
#include "sampling/kernels.h"
#include "sampling/team.cuh"

namespace decodeops::sampling {

// Each thread streams its tokens through a ring of its own in shared memory. If they all fit, which in 8 full
// blocks is up to 262,144 tokens, they stay there and only the first pass reads the row.
constexpr int kRingQuads = 8;

// Four neighbouring tokens: the unit of loads, and of random bits.
struct Quad {
  float value[kQuadSize];
  int number;

  __device__ Quad(float4 x, int number) : value{x.x, x.y, x.z, x.w}, number(number) {}

  __device__ int index(int i) const { return kQuadSize * number + i; }
  __device__ float largest() const { return fmaxf(fmaxf(value[0], value[1]), fmaxf(value[2], value[3])); }

  // rank_of(value[i], index(i)) >= floor, in half the instructions.
  __device__ bool reaches(int i, Rank floor) const {
    const bool wins_tie = static_cast<uint32_t>(index(i)) <= static_cast<uint32_t>(index_of(floor));
    return (value[i] > value_of(floor)) | (wins_tie & (value[i] == value_of(floor)));
  }
};

// The grid is [row, block of its team].
inline LaunchShape team_launch(const FilterParams& params, const DeviceFacts& device) {
  const auto shared_bytes = [](int threads) -> int {
    return sizeof(Team::Memory) + threads * kRingQuads * sizeof(uint4);
  };
  const int quads = ceil_div(params.columns, kQuadSize);
  int threads = 4 * kWarpSize;
  while (threads < kMaxThreads && 4 * threads < quads && shared_bytes(2 * threads) <= device.max_shared_bytes)
    threads *= 2;
  int blocks = quads > 4 * threads ? std::min(kMaxClusterSize, ceil_div(quads, 2 * threads)) : 1;
  while (blocks > 1 && device.clusters[blocks] < params.rows) --blocks;
  return {dim3(params.rows, blocks), threads, shared_bytes(threads), blocks};
}

class Row {
 public:
  __device__ explicit Row(const FilterParams& params) : params_(params) {}

  __device__ int size() const { return params_.columns; }
  __device__ float operator[](int index) const { return load_float(data(), index, dtype()); }

  // The first pass. It returns the best of this thread's tokens, which later lets it sit out most others.
  __device__ Rank find_own_best() {
    float best = -INFINITY;
    int best_index = 0;
    for_each_quad([&](const Quad& quad) {
#pragma unroll
      for (int i = 0; i < kQuadSize; ++i) {
        if (!(quad.value[i] <= best) && best == best) best = quad.value[i], best_index = quad.index(i);
      }
    });
    own_best_ = best;
    is_resident_ = first_quad() + kRingQuads * quad_step() >= whole_quads();
    return rank_of_any(best, best_index);
  }

  __device__ bool reaches(Rank floor) const { return own_best_ >= value_of(floor); }

  // Leaves out the quads whose values are all below the floor's.
  template <class Visit>
  __device__ void for_each_quad_from(Rank floor, Visit visit) const {
    if (!reaches(floor)) return;
    for_each_quad([&, least = value_of(floor)](const Quad& quad) {
      if (quad.largest() >= least) visit(quad);
    });
  }

  // Calls visit(value, index) for this thread's tokens from rank `low` to rank `high`.
  template <class Visit>
  __device__ void for_each_between(Rank low, Rank high, Visit visit) const {
    for_each_quad_from(low, [&](const Quad& quad) {
#pragma unroll
      for (int i = 0; i < kQuadSize; ++i) {
        if (quad.reaches(i, low) & !quad.reaches(i, high + 1)) visit(quad.value[i], quad.index(i));
      }
    });
  }

  // In order of index. The row's last quad is filled up with -inf.
  template <class Visit>
  __device__ void for_each_quad(Visit visit) const {
    const int first = first_quad(), step = quad_step(), whole = whole_quads();
    const int quads = pinned(ceil_div<uint32_t>(size(), kQuadSize));
    const bool is_wide = dtype() == DType::f32;
    const int quad_bytes = is_wide ? 16 : 8;
    const SharedAddress ring = shared_address(&Team::memory() + 1);
    const uint32_t turn_bytes = Team::block_size() * 16;

    // A slot is refilled as soon as it has been visited, so one cursor serves both.
    uint32_t slot = threadIdx.x * 16;
    const char* source = data() + first * quad_bytes;
    int unfetched = is_resident_ ? 0 : whole - first;
    const auto refill = [&] {
      if (unfetched > 0) is_wide ? copy_async<16>(ring + slot, source) : copy_async<8>(ring + slot, source);
      commit_copies();
      slot = (slot + turn_bytes) & (kRingQuads * turn_bytes - 1);
      source += step * quad_bytes, unfetched -= step;
    };

    if (!is_resident_) {
#pragma unroll 1
      for (int turn = 0; turn < kRingQuads; ++turn) refill();
    }
#pragma unroll 1
    for (int number = first; number < quads; number += step) {
      wait_for_copies<kRingQuads - 1>();
      visit(Quad{number < whole ? load_quad(ring + slot) : last_quad(), number});
      refill();
    }
  }

  // Neighbouring warps' worth of quads go to different blocks, since likely tokens often have close ids.
  __device__ static int first_quad() {
    return (threadIdx.x / kWarpSize * Team::blocks() + blockIdx.y) * kWarpSize + lane_id();
  }
  __device__ static int quad_step() { return Team::blocks() * Team::block_size(); }

 private:
  __device__ DType dtype() const { return params_.values.dtype; }
  __device__ const char* data() const { return row_at(params_.values, blockIdx.x); }
  __device__ int whole_quads() const { return static_cast<uint32_t>(size()) / kQuadSize; }

  __device__ float4 load_quad(SharedAddress slot) const {
    if (dtype() == DType::f32) return load_shared<float4>(slot);
    const auto pairs = load_shared<uint2>(slot);
    const float2 low = unpack(pairs.x, dtype()), high = unpack(pairs.y, dtype());
    return {low.x, low.y, high.x, high.y};
  }

  __device__ float4 last_quad() const {
    const int first = kQuadSize * whole_quads();
    float4 values = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
#pragma unroll 1
    for (int index = size() - 1; index >= first; --index)
      values = {(*this)[index], values.x, values.y, -INFINITY};
    return values;
  }

  const FilterParams& params_;
  float own_best_ = INFINITY;
  bool is_resident_ = false;
};

}  // namespace decodeops::sampling
