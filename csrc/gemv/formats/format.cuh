// What a weight format gives the two mainloops.
//
// A warp reads its 16 weight rows from shared memory a piece at a time, and uses a piece in rounds. In a
// round a lane decodes four registers from each of its two rows, which feed two MMAs and meet one 16-byte
// chunk of x. A sum does not care about order, so a format takes a k-tile's inputs in the order that is
// cheapest to decode, and x is arranged to follow.
//
// The tensor cores add up a span of rounds, and a thread makes an object of the format for each span:
//
//   Format(...)   reads the scales that decoding needs
//   decode()      gives a round's registers
//   end_span()    reads the scales that promote() needs, while the tensor cores work
//   promote()     adds the span's accumulators to the totals, in fp32 and under their scales
//
// A chained format has all of its scales on the operands. The tensor cores then add up the whole of K, and it
// needs only the first two.
//
// FormatBase has the defaults. With 4-bit weights and 16-bit operands, in dealt order or in runs,
// piece.row[row][round] holds eight consecutive codes, the lowest nibble first. Register i of decode() takes
// codes 2i and 2i + 1, or under Shuffle::pairs codes i and i + 4.
#pragma once

#include "device/tile.cuh"
#include "gemv/scales.cuh"

namespace decodeops::gemv {

constexpr int kPieceBytes = 64;  // Of each row

struct Piece {
  uint32_t row[2][4];
};

// Which inputs of a k-tile the four lanes of a quad decode.
enum class Order : uint8_t {
  natural,  // As the MMA has them, so x stays as it is
  dealt,    // They take turns at the chunks of x
  runs,     // Each takes a quarter
};

// The order in which a lane decodes the inputs of a chunk.
enum class Shuffle : uint8_t {
  none,
  pairs,        // Eight of 16 bits, as 04 15 26 37
  evens_first,  // Twice eight of 8 bits, as 0246 1357
};

__device__ inline uint4 shuffled(uint4 x, Shuffle shuffle) {
  if (shuffle == Shuffle::pairs)
    return {__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632), __byte_perm(x.y, x.w, 0x5410),
            __byte_perm(x.y, x.w, 0x7632)};
  if (shuffle == Shuffle::evens_first)
    return {__byte_perm(x.x, x.y, 0x6420), __byte_perm(x.x, x.y, 0x7531), __byte_perm(x.z, x.w, 0x6420),
            __byte_perm(x.z, x.w, 0x7531)};
  return x;
}

// 4 * round + lane, for the lane of a quad that takes a k-tile's chunk of x, and the round in which it does.
__device__ inline int slot_of(uint32_t chunk, Order order, uint32_t rounds) {
  return order == Order::runs ? chunk % rounds * 4 + chunk / rounds : chunk;
}

// Which of the many-rows kernels are compiled for a format. A rare one has only the narrow.
enum class Tiles : uint8_t { narrow, wide, both };

// A rough time of one warpgroup's k-tile on an H200, in nanoseconds: so much, and so much for each column.
struct TileCost {
  float fixed, by_column;
};

template <class T, int kBits, Order kLaneOrder, class ScaleSource>
struct FormatBase {
  using Operand = T;
  using Accumulator = std::conditional_t<std::is_same_v<T, int8_t>, int, float>;
  using Scales = ScaleSource;
  static constexpr int kWeightBits = kBits;
  static constexpr Order kOrder = kLaneOrder;

  // Of a k-tile.
  static constexpr int kBytes = kTileInputs * kBits / 8, kRounds = kTileInputs * sizeof(T) / 64;
  static constexpr int kPieceRounds = kRounds * kPieceBytes / kBytes;

  static constexpr int kSpanRounds = kRounds;
  static constexpr bool kIsExact = false;  // Its accumulators lose nothing, so a span may be many k-tiles
  static constexpr bool kIsChained = false, kMayHaveZeros = false;
  static constexpr float kOutputScale = 1;   // Undoes a constant factor that decoding leaves in
  static constexpr bool kIsDecoded = true;   // Otherwise wgmma reads the weights from shared memory
  static constexpr bool kIsSwapped = false;  // x is the MMA's A operand, and the weights are B
  static constexpr Tiles kTiles = Tiles::both;

  static constexpr Shuffle kShuffle = Shuffle::none;

  __device__ void end_span() {}

  // Where in a swizzled tile of weights a lane starts to read: a quad's row, the upper or lower one, and a
  // chunk.
  __device__ static int3 lane_place() {
    if constexpr (kOrder == Order::runs) return {quad_id(), 0, quad_lane() * kBytes / kPieceBytes};
    return {lane_id() % 8, lane_id() / 8 % 2, lane_id() / 16};
  }

  // The first or the second piece of 128 bytes, or one half of it. The lower rows lie `lower_offset` after
  // the upper ones.
  template <int kHalves = 2>
  __device__ static void load_piece(Piece& piece, SharedAddress lane_start, int lower_offset, int index,
                                    int first_half = 0) {
    if constexpr (kOrder == Order::runs) {
      using Run = std::conditional_t<kHalves == 2, uint4, uint2>;
      const SharedAddress upper =
          Swizzled<128>::skip_chunks(lane_start, kBits == 4 ? 4 * index : index) + 8 * first_half;
      for (int row = 0; row < 2; ++row) {
        const auto run = load_shared<Run>(upper + row * lower_offset);
        memcpy(piece.row[row] + 2 * first_half, &run, sizeof(Run));
      }
    } else {
#pragma unroll
      for (int half = first_half; half < first_half + kHalves; ++half) {
        uint32_t words[4];
        load_matrices(words, Swizzled<128>::skip_chunks(lane_start, 4 * index + 2 * half));
        for (int i = 0; i < 4; ++i) piece.row[i % 2][2 * half + i / 2] = words[i];
      }
    }
  }
};

// For the formats whose operands are the weights as they are.
template <class T, class Scales>
struct Undecoded : FormatBase<T, 8 * sizeof(T), Order::natural, Scales> {
  static constexpr bool kIsDecoded = false;

  __device__ void decode(uint32_t (&registers)[4], const Piece& piece, int row, int) const {
    for (int i = 0; i < 4; ++i) registers[i] = piece.row[row][i];
  }
};

// The A operands of a round's two MMAs. Rounds count from the start of the k-tile.
template <class Format>
__device__ inline void decode_round(uint32_t (&first)[4], uint32_t (&second)[4], const Format& span,
                                    const Piece& piece, int round) {
  uint32_t upper[4], lower[4];
  span.decode(upper, piece, 0, round % Format::kPieceRounds);
  span.decode(lower, piece, 1, round % Format::kPieceRounds);
  set_operands(first, second, upper, lower);
}

}  // namespace decodeops::gemv
