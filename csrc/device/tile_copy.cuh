// Asynchronous copies of a tensor map's tiles: by TMA where there is one, and otherwise by cp.async.
#pragma once

#include "device/tile.cuh"

namespace decodeops {

// How often a copy arrives at its barrier.
constexpr int tile_copy_arrivals(bool has_tma) { return has_tma ? 1 : kWarpSize; }

// Calls use(copy), for a loop over the tiles from `first_row` of a matrix. With copy(to, first_byte, barrier)
// a whole warp copies kTiles of them, which follow each other along the rows. Each lands as a
// Swizzled<kRowBytes> tile, `pitch` bytes after the one before, with zeros for whatever lies outside the
// matrix. If the map is shared, both blocks make the same calls, and each fetches half of the rows for both.
// That, and rows with partners, need kIsAnyMap.
template <int kRowBytes, int kTiles, bool kIsAnyMap, class Use>
__device__ inline void with_tile_copy(const TensorMap& map, int first_row, int matrix, int pitch,
                                      uint64_t policy, Use use) {
  const TiledMatrices& source = map.source;
  const int rows = source.tile_rows, box_rows = map.box_rows;
  const auto copy_box = [&](auto is_shared, SharedAddress to, int byte, int row, Barrier& landed) {
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      tma_load<decltype(is_shared)::value>(to + i * pitch + row * kRowBytes, map,
                                           {byte + i * kRowBytes, first_row + row, matrix}, landed, policy);
  };
  if (has_tma() && kIsAnyMap && source.is_shared) {
    const int own_half = blockIdx.y * box_rows;
    use([&](SharedAddress to, int byte, Barrier& landed) {
      expect_tiles(landed, kTiles * rows * kRowBytes);
      copy_box(std::true_type(), to, byte, own_half, landed);
    });
  } else if (has_tma() && (!kIsAnyMap || box_rows == rows)) {
    use([&](SharedAddress to, int byte, Barrier& landed) {
      expect_tiles(landed, kTiles * rows * kRowBytes);
      copy_box(std::false_type(), to, byte, 0, landed);
    });
  } else if (has_tma()) {
    use([&](SharedAddress to, int byte, Barrier& landed) {
      expect_tiles(landed, kTiles * rows * kRowBytes);
#pragma unroll 1
      for (int row = 0; row < rows; row += box_rows) copy_box(std::false_type(), to, byte, row, landed);
    });
  } else {
    use([&](SharedAddress to, int first_byte, Barrier& landed) {
      constexpr int kChunks = Swizzled<kRowBytes>::kChunks, kLanesPerRow = kTiles * kChunks;
      const int chunk = lane_id() % kLanesPerRow, byte = first_byte + 16 * chunk;
      const char* first = static_cast<const char*>(source.data) + matrix * source.matrix_stride + byte;
      for (uint32_t row = lane_id() / kLanesPerRow; row < uint32_t(rows); row += kWarpSize / kLanesPerRow) {
        copy_async<16>(to + chunk / kChunks * pitch + Swizzled<kRowBytes>::offset(row, chunk % kChunks),
                       first + source.offset_of(first_row + row),
                       source.has_row(first_row + row) && byte < source.row_bytes);
      }
      arrive_after_copies(landed);
    });
  }
}

}  // namespace decodeops
