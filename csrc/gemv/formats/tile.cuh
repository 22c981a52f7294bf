// What a weight format gives the many-rows mainloop, which reads weights a k-tile at a time.
//
// A format is a class of which each consumer thread makes one for each k-tile. Weights are the A operand. In
// a round, a thread decodes four registers from each of its two rows, which feed two MMAs. A sum does not
// care about order, so a format takes a k-tile's inputs in the order that is cheapest to decode, and x is
// packed to follow. TileFormat has the defaults.
//
//   Scales         how its scales reach shared memory, and where a thread finds its own
//   kSpanRounds    rounds that the tensor cores add up
//   begin_span()   reads the scales that decoding needs, before the weights arrive
//   end_span()     reads those that promote() needs, while the tensor cores work
//   promote()      adds a span's accumulators to the totals, in fp32 and under their scales
//   place_of()     where a pair of a k-tile's octet of x goes, counted in pairs
//   kInterleaved   an octet's pairs are 04 15 26 37, rather than 01 23 45 67
//   kOutputScale   undoes a constant factor that decoding leaves in
//   kCost          for choosing the shape of the tiles
//   kIsRare        it is compiled for fewer widths of tile
#pragma once

#include <algorithm>

#include "device/tile.cuh"
#include "gemv/many_rows/scales.cuh"

namespace decodeops::gemv {

// For an octet that a quad's lane `slot % 4` decodes in round `slot / 4`.
__device__ inline int place_in_round(int slot, int pair) { return slot / 4 * 16 + pair * 4 + slot % 4; }

template <class T, int kBits>
struct TileFormat {
  using Operand = T;
  using Accumulator = std::conditional_t<std::is_same_v<T, int8_t>, int, float>;
  static constexpr int kWeightBits = kBits;
  // Of a row's k-tile, and of a row in shared memory. A k-tile of 16-bit weights is two tiles there.
  static constexpr int kBytes = kTileInputs * kBits / 8, kRowBytes = std::min(kBytes, 128);
  static constexpr int kRounds = kTileInputs * sizeof(T) / 64, kSpanRounds = kRounds;
  static constexpr bool kInterleaved = false, kRescalesX = false;
  static constexpr float kOutputScale = 1;
  static constexpr bool kIsRare = false;

  __device__ static int place_of(int octet, int pair) { return 4 * octet + pair; }

  // Within a stage's weights. By default it is for load_matrices(), of two chunks of both rows.
  __device__ static uint32_t lane_offset(const Scheduler& scheduler, int warp) {
    return offset_of(scheduler, row_of_quad(scheduler, warp, lane_id() % 8, lane_id() / 8 % 2),
                     lane_id() / 16);
  }

  __device__ static uint32_t offset_of(const Scheduler& scheduler, TileRow row, int chunk) {
    const int first = row.part * scheduler.part_rows;
    return first * (kBytes - kRowBytes) + Swizzled<kRowBytes>::offset(first + row.row, chunk);
  }

  __device__ void begin_span(int) {}
  __device__ void end_span() {}
};

// Without Hopper's larger share of registers for the consumers, wider tiles would spill.
template <class Format>
__host__ __device__ constexpr bool runs_without_wgmma(int tile_columns) {
  return tile_columns <= 64 && !std::is_same_v<typename Format::Operand, e4m3>;
}

// Weights that need no decoding.
template <class T>
class OperandTile : public TileFormat<T, 8 * sizeof(T)> {
 public:
  __device__ OperandTile(const TileCall& call, SharedAddress weights)
      : weights_(weights), tile_bytes_(call.scheduler.part_rows * 128) {}

  __device__ void decode(uint32_t (&upper)[4], uint32_t (&lower)[4], int round) const {
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      uint32_t words[4];
      load_matrices(words,
                    Swizzled<128>::skip_chunks(weights_, round % 2 * 4 + 2 * step) + round / 2 * tile_bytes_);
      upper[2 * step] = words[0], lower[2 * step] = words[1];
      upper[2 * step + 1] = words[2], lower[2 * step + 1] = words[3];
    }
  }

 private:
  const SharedAddress weights_;
  const int tile_bytes_;
};

}  // namespace decodeops::gemv
