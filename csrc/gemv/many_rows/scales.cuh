// The kinds of scales that go on a k-tile's accumulators or operands.
//
// A k-tile needs a few bytes from each row, at any alignment, which TMA cannot fetch. So the kScaleThreads of
// the producer `request` a window of several k-tiles with cp.async. A consumer makes an object for each
// window. The first request delays the whole block, so these loops do little but step a pointer.
#pragma once

#include "gemv/many_rows/call.cuh"

namespace decodeops::gemv {

constexpr int kScaleThreads = 2 * kWarpSize;

struct Window {
  SharedAddress base;
  const WorkItem& item;
  int first_k_tile;
};

struct NoTileScales {
  template <int kN8>
  __device__ static void request(const TileCall&, const Window&, int) {}
  __device__ NoTileScales(const TileCall&, const Window&, int) {}
};

// A scale, and perhaps a zero point, for each group of each weight row. A row's entries are copied in the
// aligned pieces of 16 bytes that cover them, and keep their offset within the first.
class GroupScales {
 public:
  static constexpr int kPieces = 3, kPitch = 16 * kPieces;
  static constexpr int kEntryBytes = kPitch - 16;  // What a row has room for at any alignment

  SharedAddress scales[2], zeros[2];  // Where group 0 of a thread's rows would be

  template <int kN8>
  __device__ static void request(const TileCall& call, const Window& window, int thread) {
    constexpr int kStep = kScaleThreads / kPieces;
    const Scheduler& scheduler = call.scheduler;
    const int piece = thread % kPieces,
              rows = min(scheduler.part_rows, scheduler.stack_rows - window.item.first_row);
#pragma unroll 1
    for (int i = 0; i < (call.sides.zeros.data ? 4 : 2) && thread < kStep * kPieces;
         i += 2 - scheduler.is_stacked) {
      const SideArray& array = i < 2 ? call.sides.scales : call.sides.zeros;
      const TileRow first = {i % 2, thread / kPieces};
      const int skipped = skipped_bytes(call, window, array), left = array.row_bytes - skipped;
      const char* from = array.row_at(window.item.matrix, first.in_matrix(scheduler, window.item)) + skipped;
      SharedAddress to =
          window.base + (i / 2 * scheduler.tile_rows + first.in_tile(scheduler)) * kPitch + 16 * piece;
#pragma unroll 1
      for (int row = first.row; row < rows;
           row += kStep, from += kStep * array.row_stride, to += kStep * kPitch) {
        const int byte = 16 * piece - reinterpret_cast<uintptr_t>(from) % 16;
        array.copy_piece(to, from + byte, max(0, min(16, left - byte)));
      }
    }
  }

  __device__ GroupScales(const TileCall& call, const Window& window, int warp) {
    const Scheduler& scheduler = call.scheduler;
    for (int half = 0; half < 2; ++half) {
      const TileRow row = row_of_quad(scheduler, warp, quad_id(), half);
      const auto origin = [&](const SideArray& array, int first_line) {
        const uint32_t skipped = skipped_bytes(call, window, array);
        const auto start = reinterpret_cast<uintptr_t>(
            array.row_at(window.item.matrix, row.in_matrix(scheduler, window.item)));
        return window.base + (first_line + row.in_tile(scheduler)) * kPitch +
               (static_cast<uint32_t>(start) + skipped) % 16 - skipped;
      };
      scales[half] = origin(call.sides.scales, 0);
      zeros[half] = origin(call.sides.zeros, scheduler.tile_rows);
    }
  }

 private:
  __device__ static int skipped_bytes(const TileCall& call, const Window& window, const SideArray& array) {
    return call.sides.group.divide(window.first_k_tile * kTileInputs) * array.entry_bytes;
  }
};

// For each k-tile, a line with a scale for each column of x, and then two for each warp: those of the blocks
// that hold its upper and its lower rows.
class BlockScales {
 public:
  static constexpr int kWindowKTiles = 8;
  static constexpr float kColumnCost = 0.5f;  // What they add to a TileCost

  __host__ __device__ static constexpr int line_bytes(int tile_columns) {
    return (tile_columns + 2 * 4 * kMaxConsumers) * sizeof(float);
  }

  template <int kN8>
  __device__ static void request(const TileCall& call, const Window& window, int thread) {
    static_assert(kScaleThreads / kWindowKTiles == 8);
    const WorkItem& item = window.item;
    const int first = thread / kWindowKTiles, k_tile = window.first_k_tile + thread % kWindowKTiles;
    if (k_tile >= item.end_k_tile) return;
    const SharedAddress line = window.base + thread % kWindowKTiles * line_bytes(8 * kN8);
    const auto& [of_weights, of_x] = call.bytes;
#pragma unroll 1
    for (int i = first; i < call.scheduler.tile_rows / 8; i += 8) {
      const SharedAddress to = line + 4 * (8 * kN8 + i);
      const int row = row_of_quad(call.scheduler, i / 2, 0, i % 2).in_matrix(call.scheduler, item);
      of_weights.data
          ? copy_async<4>(to, &element_at(of_weights, item.matrix, row / kScaleBlock, k_tile), row < call.n)
          : store_shared(to, 1.0f);
    }
    // A consumer's four columns of two n8 tiles become one vector.
    const SharedAddress to = line + 4 * (first / 2 * 4 + first % 2);
    const float* from = &element_at(of_x, item.x_matrix, item.first_column + first, k_tile);
    const int live = item.end_column - item.first_column - first;
#pragma unroll
    for (int j = 0; j < kN8; ++j, from = pinned(from + 8 * of_x.stride[1])) {
      if (8 * j < live) copy_async<4>(to + 4 * (j / 2 * 16 + j % 2 * 2), from);
    }
  }

  __device__ BlockScales(const TileCall& call, const Window& window, int warp)
      : lines_(window.base - window.first_k_tile * line_bytes(call.scheduler.tile_columns)), warp_(warp) {}

  // Only stacked rows can lie in two blocks.
  template <bool kMayDiffer, class Accumulator, int kN8>
  __device__ void add_scaled(float (&sums)[kN8][4], const Accumulator (&span)[kN8][4], int k_tile) const {
    const SharedAddress line = lines_ + k_tile * line_bytes(8 * kN8);
    const auto of_weights = load_shared<float2>(line + 4 * (8 * kN8 + 2 * warp_));
#pragma unroll
    for (int j = 0; j < kN8; j += 2) {
      const auto vector = load_shared<float4>(line + 32 * j + 16 * quad_lane());
      const float of_x[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float scale =
            (kMayDiffer && i % 4 >= 2 ? of_weights.y : of_weights.x) * of_x[i / 4 * 2 + i % 2];
        float& sum = sums[j + i / 4][i % 4];
        sum = fmaf(static_cast<float>(span[j + i / 4][i % 4]), scale, sum);
      }
    }
  }

 private:
  SharedAddress lines_;
  int warp_;
};

}  // namespace decodeops::gemv
