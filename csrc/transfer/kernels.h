// Parameters and launchers of the transfer family. Launchers are never called with nothing to copy.
#pragma once

#include <vector>

#include "core/gpu.h"
#include "core/views.h"

namespace decodeops::transfer {

// Where a pool keeps its entries. An entry is one slot's rows, one for each head. Strides count bytes.
struct PoolLayout {
  int64_t page_stride = 0;
  int64_t slot_stride = 0;
  int64_t row_stride = 0;
  int page_size = 1;
  int slots = 0;
};

struct PoolPair {
  char* dst = nullptr;
  const char* src = nullptr;
};

// Pairs of pools that are laid out alike, such as the K and V of every layer.
struct TransferParams {
  std::vector<PoolPair> pairs;
  PoolLayout dst, src;
  Indices dst_slots, src_slots;  // [entries]
  int entries = 0;
  int rows = 0;
  int row_bytes = 0;  // This, every stride and every address are multiples of 8
  bool touches_host = false;
};

// The slots are on the GPU. A `max_blocks` of 0 leaves the grid to the launcher.
void transfer_by_kernel(const TransferParams& params, int max_blocks, const Gpu& gpu);

// The slots are on the host, and are read before it returns.
void transfer_by_copy_engine(const TransferParams& params, const Gpu& gpu);

}  // namespace decodeops::transfer
