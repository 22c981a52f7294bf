// transfer_kv by kernel. Pinned host memory is mapped into the GPU's addresses, so one kernel serves all
// links.
#include <algorithm>

#include "device/launch.cuh"
#include "device/memory.cuh"
#include "device/warp.cuh"
#include "transfer/kernels.h"

namespace decodeops::transfer {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kThreadsInFullGrid = 128;
constexpr int kLoadsInFlight = 4;
constexpr int kLineBytes = 128;
constexpr int kMaxPairs = 64;  // Their addresses are kernel parameters, so no table has to be sent ahead

// PCIe 5 carries about 55 KB in a microsecond, and answers a read in a few. These blocks keep 512 KB in
// flight, and more would only take multiprocessors from the model.
constexpr int kHostBlocks = 16;

struct Side {
  PoolLayout layout;
  Divisor by_page_size;
  Indices slots;

  __device__ bool has(int slot) const {
    return static_cast<uint32_t>(slot) < static_cast<uint32_t>(layout.slots);
  }

  __device__ int64_t row_offset(uint32_t slot, uint32_t row) const {
    const uint32_t page = by_page_size.divide(slot);
    return page * layout.page_stride + (slot - page * layout.page_size) * layout.slot_stride +
           row * layout.row_stride;
  }
};

struct TransferCall {
  Side dst, src;
  Divisor by_row_threads, by_rows, by_pairs;
  int row_vectors = 0;
  int entries = 0;
  int tiles = 0;  // In all pairs
  PoolPair pairs[kMaxPairs];
};

// A few threads take turns at a row's vectors, so each works out its two addresses once. A tile is a warp's
// worth of these threads, whatever the size of a row. Neighbouring warps take the same tile of different
// pairs: they read the same slots, and in a pool that keeps a token's layers together, the same pages of
// memory.
template <class Vector>
__global__ void __launch_bounds__(kMaxThreads, 3) transfer_kernel(const __grid_constant__ TransferCall call) {
  const int warps = gridDim.x * warp_count(), row_threads = call.by_row_threads.value;
  wait_for_prior_kernels();
  let_next_kernel_start();

  for (int tile = blockIdx.x * warp_count() + warp_id(); tile < call.tiles; tile += warps) {
    const int tile_in_pair = call.by_pairs.divide(tile), thread = tile_in_pair * kWarpSize + lane_id();
    const int flat_row = call.by_row_threads.divide(thread), column = thread - flat_row * row_threads;
    const int entry = call.by_rows.divide(flat_row), row = flat_row - entry * call.by_rows.value;
    if (entry >= call.entries) continue;
    PendingIndex dst_slot, src_slot;
    dst_slot.fetch(call.dst.slots, entry);
    src_slot.fetch(call.src.slots, entry);
    const PoolPair pair = call.pairs[tile - tile_in_pair * call.by_pairs.value];
    if (!(call.dst.has(dst_slot.get()) & call.src.has(src_slot.get()))) continue;

    const auto* source = reinterpret_cast<const Vector*>(pair.src + call.src.row_offset(src_slot.low, row));
    auto* target = reinterpret_cast<Vector*>(pair.dst + call.dst.row_offset(dst_slot.low, row));
    Vector loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (column + i * row_threads < call.row_vectors) loaded[i] = source[column + i * row_threads];
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (column + i * row_threads < call.row_vectors) target[column + i * row_threads] = loaded[i];
    }
  }
}

bool is_aligned_to_16(const TransferParams& params) {
  uint64_t bits = params.row_bytes;
  for (const PoolLayout& pool : {params.dst, params.src})
    bits |= pool.page_stride | pool.slot_stride | pool.row_stride;
  for (const PoolPair& pair : params.pairs) {
    bits |= reinterpret_cast<uintptr_t>(pair.dst) | reinterpret_cast<uintptr_t>(pair.src);
  }
  return bits % 16 == 0;
}

// Between GPU pools, small blocks with a tile to each warp spread even a short transfer over the GPU.
LaunchShape launch_shape(int tiles, int max_blocks) {
  if (max_blocks == 0) return {dim3(ceil_div(tiles, kThreadsInFullGrid / kWarpSize)), kThreadsInFullGrid};
  const int warps = std::min(ceil_div(tiles, std::min(max_blocks, tiles)), kMaxThreads / kWarpSize);
  return {dim3(std::min(max_blocks, ceil_div(tiles, warps))), warps * kWarpSize};
}

template <class Vector>
void launch_pairs(const TransferParams& params, int max_blocks, const Gpu& gpu) {
  const int row_vectors = params.row_bytes / sizeof(Vector);
  // Each of a row's loads takes whole cache lines, which cross PCIe as whole packets.
  const int row_threads = std::min(
      round_up<int>(ceil_div(row_vectors, kLoadsInFlight), kLineBytes / sizeof(Vector)), row_vectors);
  TransferCall call;
  call.dst = {params.dst, Divisor(params.dst.page_size), params.dst_slots};
  call.src = {params.src, Divisor(params.src.page_size), params.src_slots};
  call.by_row_threads = Divisor(row_threads);
  call.by_rows = Divisor(params.rows);
  call.row_vectors = row_vectors;
  call.entries = params.entries;
  for (size_t first = 0; first < params.pairs.size(); first += kMaxPairs) {
    const auto pairs = static_cast<int>(std::min<size_t>(params.pairs.size() - first, kMaxPairs));
    std::copy_n(&params.pairs[first], pairs, call.pairs);
    call.by_pairs = Divisor(pairs);
    call.tiles = ceil_div(params.entries * params.rows * row_threads, kWarpSize) * pairs;
    launch<transfer_kernel<Vector>>(gpu, launch_shape(call.tiles, max_blocks), call);
  }
}

}  // namespace

void transfer_by_kernel(const TransferParams& params, int max_blocks, const Gpu& gpu) {
  if (max_blocks == 0 && params.touches_host) max_blocks = kHostBlocks;
  if (is_aligned_to_16(params)) return launch_pairs<uint4>(params, max_blocks, gpu);
  launch_pairs<uint2>(params, max_blocks, gpu);
}

}  // namespace decodeops::transfer
