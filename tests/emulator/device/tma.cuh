// Host model of csrc/device/ptx/tma.cuh. A copy poisons its target at once, and lands at its barrier's wait.
#pragma once

#include "core/tensor_map.h"

namespace decodeops {

inline bool has_tma() { return emulator::is_hopper; }

using TileOrigin = int3;

inline void prefetch_descriptor(const TensorMap&) {}

inline void arrive_expecting(Barrier& barrier, int bytes) {
  barrier.bytes += bytes;
  barrier.arrive();
}

// The swizzle as the hardware has it: address bits from 7 up are mixed into those from 4 up.
inline char* swizzled(SharedAddress address, int width) {
  return dynamic_shared() + (address ^ (address >> 3 & (width - 16)));
}

inline void load_in_block(int block, SharedAddress to, const TensorMap& map, TileOrigin at, Barrier& landed) {
  char* shared = emulator::shared_memory_of(block);
  const TiledMatrices source = map.source;
  const int width = source.tile_row_bytes, bytes = map.box_rows * width;
  if (to % 128 || at.x % 16 || (source.has_partners && at.y % 16)) __builtin_trap();
  std::memset(shared + to, 0xFF, bytes);
  emulator::queue_tile(block, shared + shared_address(&landed), [=] {
    for (int i = 0; i < bytes; i += 16) {
      const int64_t row = int64_t{at.y} + i / width, byte = at.x + i % width;
      const bool has_row = source.has_row(row) && at.z >= 0 && at.z < source.matrices;
      std::memset(swizzled(to + i, width), 0, 16);
      if (!has_row || byte >= source.row_bytes) continue;
      const int64_t offset = at.z * source.matrix_stride + source.offset_of(row) + byte;
      std::memcpy(swizzled(to + i, width), static_cast<const char*>(source.data) + offset,
                  min<int64_t>(16, source.row_bytes - byte));
    }
    return bytes;
  });
}

inline void expect_tiles(Barrier& barrier, int bytes) {
  __syncwarp();
  if (emulator::lane() == 0) arrive_expecting(barrier, bytes);
}

template <bool kMulticast>
void tma_load(SharedAddress to, const TensorMap& map, TileOrigin at, Barrier& landed, uint64_t) {
  for (int other = 0; other <= kMulticast && emulator::lane() == 0; ++other)
    load_in_block(emulator::block_in_cluster() ^ other, to, map, at, landed);
}

}  // namespace decodeops
