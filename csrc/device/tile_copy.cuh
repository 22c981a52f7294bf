// Asynchronous copies of a tensor map's tiles: by TMA where there is one, and otherwise by cp.async.
#pragma once

#include "device/tile.cuh"

namespace decodeops {

// How often a call of copy_tiles() arrives at its barrier.
__device__ inline int tile_copy_arrivals() { return has_tma() ? 1 : kWarpSize; }

// A whole warp copies kTiles tiles that follow each other along the rows. Each lands as a Swizzled<kRowBytes>
// tile, `pitch` bytes after the one before, with zeros for whatever lies outside the matrix.
template <int kRowBytes, int kTiles>
__device__ inline void copy_tiles(SharedAddress to, int pitch, const TensorMap& map, TileOrigin at,
                                  Barrier& landed, bool is_read_once) {
  const TiledMatrices& source = map.source;
  if (has_tma()) {
    __syncwarp();  // No lane may fall a whole phase behind the barriers that they wait for
    if (lane_id() != 0) return;
    arrive_expecting(landed, kTiles * source.tile_rows * kRowBytes);
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      tma_load(to + i * pitch, map, {at.x + i * kRowBytes, at.y, at.z}, landed, is_read_once);
  } else {
    constexpr int kChunks = Swizzled<kRowBytes>::kChunks, kLanesPerRow = kTiles * kChunks;
    const int chunk = lane_id() % kLanesPerRow, byte = at.x + 16 * chunk;
    const char* first = static_cast<const char*>(source.data) + at.z * source.matrix_stride + byte;
    for (int row = lane_id() / kLanesPerRow; row < source.tile_rows; row += kWarpSize / kLanesPerRow) {
      copy_async<16>(to + chunk / kChunks * pitch + Swizzled<kRowBytes>::offset(row, chunk % kChunks),
                     first + (at.y + row) * source.row_stride,
                     row < source.rows - at.y && byte < source.row_bytes);
    }
    arrive_after_copies(landed);
  }
}

// copy_tiles() for a cluster of two blocks that need the same tiles. The map's tiles are half as tall, and
// each block fetches one half for both. It needs TMA.
template <int kRowBytes, int kTiles>
__device__ inline void multicast_tiles(SharedAddress to, int pitch, const TensorMap& map, TileOrigin at,
                                       Barrier& landed, int block) {
  const int half_rows = map.source.tile_rows;
  __syncwarp();
  if (lane_id() != 0) return;
  arrive_expecting(landed, 2 * kTiles * half_rows * kRowBytes);
#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
    tma_multicast(to + i * pitch + block * half_rows * kRowBytes, map,
                  {at.x + i * kRowBytes, at.y + block * half_rows, at.z}, landed);
  }
}

}  // namespace decodeops
