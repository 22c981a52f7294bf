// Chooses the attention kernel's instantiation and launch shape.
#pragma once

#include <algorithm>

#include "attention/decode.cuh"
#include "attention/splits.cuh"
#include "device/launch.cuh"

namespace decodeops::attention {

// The most bands whose accumulators fit in so many registers.
template <class Cache, int kHeadSize>
constexpr int bands_within(int registers) {
  return std::is_same_v<Cache, float> ? 1 : std::clamp(4 * registers / kHeadSize, 1, 4);
}

// Enough to keep memory busy. More only lengthens its queues, and measures slower.
constexpr int kBytesInFlight = 64 * 1024;

// The most warps that shared memory holds.
template <class Block>
void choose_rings(DecodeCall& call, int merge_rows, const Gpu& gpu) {
  for (call.math_warps = Block::kMaxMathWarps; call.math_warps > 0; call.math_warps /= 2) {
    for (call.stages = call.math_warps * Block::kStageBytes < kBytesInFlight ? 2 : 1; call.stages > 0;
         --call.stages) {
      if (Block::shared_bytes(call.math_warps, call.stages, merge_rows) <= gpu.device.max_shared_bytes)
        return;
    }
  }
  throw std::runtime_error(
      "decodeops: this GPU has too little shared memory for fp32 attention with head size " +
      std::to_string(call.head_size) + "; the limit is 256");
}

template <class Cache, int kHeadSize, int kBands = 1>
void launch_decode(DecodeCall& call, const Gpu& gpu) {
  // The number of warps sets the order of the sums, so under batch_invariant the rows must not change it.
  constexpr int kInvariantBands = std::min(2, bands_within<Cache, kHeadSize>(64));
  const int rows = call.group.value * call.max_q_len;
  if constexpr (kBands < bands_within<Cache, kHeadSize>(128)) {
    if (rows > kBands * kBandRows && (kBands < kInvariantBands || !call.batch_invariant)) {
      return launch_decode<Cache, kHeadSize, 2 * kBands>(call, gpu);
    }
  }
  using Block = DecodeBlock<Cache, kHeadSize, kBands>;
  call.merge_rows = std::min(rows, kBands * kBandRows);
  if (call.batch_invariant) {
    choose_rings<DecodeBlock<Cache, kHeadSize, kInvariantBands>>(call, kInvariantBands * kBandRows, gpu);
  } else {
    choose_rings<Block>(call, call.merge_rows, gpu);
  }

  const int row_groups = ceil_div(rows, kBands * kBandRows);
  plan_splits(call, call.kv_heads * row_groups, gpu);
  const int shared_bytes = std::max(Block::shared_bytes(call.math_warps, call.stages, call.merge_rows),
                                    gpu.device.solitary_shared_bytes());
  // Heads vary fastest, so blocks that run together read neighbouring bytes of the cache.
  const dim3 grid(call.kv_heads, row_groups, call.workers.value);
  launch<decode_kernel<Cache, kHeadSize, kBands>>(
      gpu, {grid, kStewardThreads + call.math_warps * kWarpSize, shared_bytes}, call);
}

// Each cache dtype is instantiated in a file of its own, so that they compile in parallel.
template <class Cache>
void launch_decode(DecodeCall& call, const Gpu& gpu) {
  if (call.head_size <= 64) return launch_decode<Cache, 64>(call, gpu);
  if (call.head_size <= 128) return launch_decode<Cache, 128>(call, gpu);
  if (call.head_size <= 256) return launch_decode<Cache, 256>(call, gpu);
  return launch_decode<Cache, 512>(call, gpu);
}

}  // namespace decodeops::attention
