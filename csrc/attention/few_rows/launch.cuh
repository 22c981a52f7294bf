// Chooses the few-rows kernel's instantiation and launch shape.
#pragma once

#include <algorithm>

#include "attention/few_rows/mainloop.cuh"
#include "attention/splits.cuh"
#include "device/launch.cuh"

namespace decodeops::attention {

// Enough to keep memory busy. More only lengthens its queues, and measures slower.
constexpr int kBytesInFlight = 64 * 1024;

// The most warps that shared memory holds.
template <class Block>
void choose_rings(DecodeCall& call, int rows, const Gpu& gpu) {
  for (call.step_tiles = Block::kMaxMathWarps; call.step_tiles > 0; call.step_tiles /= 2) {
    for (call.stages = call.step_tiles * Block::kStageBytes < kBytesInFlight ? 2 : 1; call.stages > 0;
         --call.stages) {
      if (Block::shared_bytes(call.step_tiles, call.stages, rows) <= gpu.device.max_shared_bytes) return;
    }
  }
  throw std::runtime_error(
      "decodeops: this GPU has too little shared memory for fp32 attention with head size " +
      std::to_string(call.head_size) + "; the limit is 256");
}

template <class Cache, int kHeadSize, int kBands = 1>
void launch_few_rows(DecodeCall& call, const Gpu& gpu) {
  const int64_t rows = int64_t{call.group.value} * call.max_q_len;
  if constexpr (kBands == 1 && kHeadSize <= 256 && !std::is_same_v<Cache, float>) {
    if (rows > kBandRows) return launch_few_rows<Cache, kHeadSize, 2>(call, gpu);
  }
  using Block = DecodeBlock<Cache, kHeadSize, kBands>;
  call.block_rows = static_cast<int>(std::min<int64_t>(rows, kBands * kBandRows));
  // The number of warps sets the order of the sums, so under batch_invariant the rows must not change it.
  choose_rings<Block>(call, call.batch_invariant ? kBands * kBandRows : call.block_rows, gpu);

  call.segment_cost = 2, call.min_share = 4;
  const int row_groups = plan_pieces(call, kBands * kBandRows);
  plan_splits(call, call.kv_heads * row_groups, gpu);
  const int shared_bytes = std::max(Block::shared_bytes(call.step_tiles, call.stages, call.block_rows),
                                    gpu.device.solitary_shared_bytes());
  // Heads vary fastest, so blocks that run together read neighbouring bytes of the cache.
  const dim3 grid(call.kv_heads, row_groups, call.workers.value);
  launch<few_rows_decode_kernel<Cache, kHeadSize, kBands>>(
      gpu, {grid, kStewardThreads + call.step_tiles * kWarpSize, shared_bytes}, call);
}

// Each cache dtype is instantiated in a file of its own, so that they compile in parallel.
template <class Cache>
void launch_few_rows(DecodeCall& call, const Gpu& gpu) {
  if (call.head_size <= 64) return launch_few_rows<Cache, 64>(call, gpu);
  if (call.head_size <= 128) return launch_few_rows<Cache, 128>(call, gpu);
  if (call.head_size <= 256) return launch_few_rows<Cache, 256>(call, gpu);
  return launch_few_rows<Cache, 512>(call, gpu);
}

}  // namespace decodeops::attention
