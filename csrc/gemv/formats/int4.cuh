// Signed nibbles with a scale, and perhaps a zero point, for each group. The operands are the exact integers,
// and the scale goes on the accumulators.
#pragma once

#include "gemv/formats/tile.cuh"
#include "gemv/formats/unit.cuh"

namespace decodeops::gemv {

// With its sign bit flipped a nibble is q + 8. Alone in either half of T's low byte it reads as a subnormal
// in proportion to that, and one FMA brings it to (q - zero) / kOutputScale.
template <class T>
struct Int4Codes {
  static constexpr float kOutputScale = kIsHalf<T> ? 0x1p9f : 0x1p6f;
  static constexpr uint32_t kPlainOffset = pair_of_powers<T>(kIsHalf<T> ? 3 - 9 : 3 - 6) | 0x80008000;

  __device__ static uint32_t offset_of(int zero) {
    const float addend = (-8 - zero) / kOutputScale;
    return pack<T>(addend, addend);
  }

  // Gives the pairs 04 15 26 37.
  __device__ static void decode(uint32_t (&pairs)[4], uint32_t codes, uint32_t offset) {
    constexpr int kLargestExponent = kIsHalf<T> ? 15 : 127;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int place = i % 2 * 4;
      const uint32_t nibbles = mask_and_flip(codes >> i / 2 * 8, 0x000F000F << place, 0x00080008 << place);
      pairs[i] = fma_pairs<T>(nibbles, pair_of_powers<T>(kLargestExponent - place), offset);
    }
  }
};

// A span is kSpanInputs long, and lies within a group.
template <class T, int kSpanInputs, bool kMayHaveZeros>
struct Int4 {
  using Operand = T;
  using Words = DealtWords;
  static constexpr int kInputs = 256, kSpanRounds = kSpanInputs / 32;
  static constexpr bool kInterleaved = true, kIsFp4 = false;

  static constexpr float kOutputScale = Int4Codes<T>::kOutputScale;

  __device__ static int slot_of(int octet) { return octet; }

  // A quad needs two rows' scales for every span. Its lanes read a quarter each.
  static constexpr int kReads = kInputs / kSpanInputs / 2;

  struct ScaleRows {
    SharedAddress scales = 0, zeros = 0;
    int first_input = 0;

    ScaleRows() = default;
    __device__ ScaleRows(const SideArrays& sides, const ScaleWindow& window, int first_row) {
      const int row = first_row + quad_id() + quad_lane() % 2 * 8;
      scales = pinned(window.scales_of(sides, row));
      zeros = kMayHaveZeros ? pinned(window.zeros_of(sides, row)) : 0;
      first_input = quad_lane() / 2 * kSpanInputs;
      if (!kMayHaveZeros) first_input = pinned(first_input);  // Zero points leave no register to spare
    }

    __device__ void next_tile(const SideArrays& sides) {
      scales += kUnitRows * sides.scales.pitch;
      zeros += kUnitRows * sides.zeros.pitch;
    }
  };

  struct Scales {
    float scale[kReads];
    int zero[kReads];
    uint32_t offset[kReads];  // The zero point as `decode` takes it

    // Long spans have a kernel of their own for weights without zero points.
    __device__ Scales(const SideArrays& sides, const ScaleRows& rows, int chunk)
        : Scales(sides, rows, chunk, kMayHaveZeros && (kSpanInputs == 128 || sides.zeros.data)) {}

    __device__ Scales(const SideArrays& sides, const ScaleRows& rows, int chunk, bool has_zeros) {
#pragma unroll
      for (int i = 0; i < kReads; ++i) {
        const int group = sides.group.divide(chunk * kInputs + 2 * i * kSpanInputs + rows.first_input);
        const SharedAddress entry = rows.scales + group * sides.scales.entry_bytes;
        const uint32_t word = load_shared<uint32_t>(entry & ~3u) >> entry % 4 * 8;
        scale[i] = sides.dtype == DType::f16 ? unpack<half>(word).x
                                             : bits_as<float>(word << (32 - 8 * sides.scales.entry_bytes));
        zero[i] = has_zeros ? load_shared<int8_t>(rows.zeros + group) : 0;
        offset[i] = Int4Codes<T>::offset_of(zero[i]);
      }
    }
  };

  class Span {
   public:
    __device__ Span(const Scales& scales, int span) {
      for (int row = 0; row < 2; ++row) {
        scale_[row] = from_quad_lane(scales.scale[span / 2], span % 2 * 2 + row);
        offset_[row] = kMayHaveZeros ? from_quad_lane(scales.offset[span / 2], span % 2 * 2 + row)
                                     : Int4Codes<T>::kPlainOffset;
      }
    }

    __device__ float scale(int row) const { return scale_[row]; }

    __device__ void decode(uint32_t (&pairs)[4], const Words& words, int row, int round) const {
      Int4Codes<T>::decode(pairs, words.row[row][round], offset_[row]);
    }

   private:
    float scale_[2];
    uint32_t offset_[2];
  };
};

// For the narrow kernel alone, where x stays in 8 bits and `add_unit` takes the place of decoding.
//
// In the upper half of a byte, a nibble is an INT8 of 16 times its value. A zero point need not fit a byte
// together with the codes, so it goes on the sum of x, which a second MMA gives. Groups are multiples of 128.
struct Int4ByInt8 : KeepsByteX {
  using Words = DealtWords;
  using ScaleRows = Int4<half, 128, true>::ScaleRows;
  static constexpr int kInputs = 256, kLaneBytes = 8;  // A lane reads so much of x at once
  static constexpr float kOutputScale = 1.0f / 16;

  struct Scales : Int4<half, 128, true>::Scales {
    __device__ Scales(const SideArrays& sides, const ScaleRows& rows, int chunk)
        : Int4<half, 128, true>::Scales(sides, rows, chunk, sides.zeros.data) {}
  };

  template <int kBands>
  __device__ static void add_unit(float (&sums)[kBands][4], const Words& words, const Scales& scales,
                                  const SharedAddress (&x)[kBands]) {
    constexpr uint32_t kUpperHalves = 0xF0F0F0F0, kMinusOnes = kUpperHalves;
#pragma unroll
    for (int span = 0; span < 2; ++span) {
      int products[kBands][4] = {}, minus_x[kBands][4] = {};
#pragma unroll
      for (int round = 4 * span; round < 4 * span + 4; ++round) {
        const uint32_t upper = words.row[0][round], lower = words.row[1][round];
        const uint32_t a[] = {upper << 4 & kUpperHalves, lower << 4 & kUpperHalves, upper & kUpperHalves,
                              lower & kUpperHalves};
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          const auto octet = load_shared<uint2>(x[band] + 32 * round);
          const uint32_t even = __byte_perm(octet.x, octet.y, 0x6420),
                         odd = __byte_perm(octet.x, octet.y, 0x7531);
          mma<int8_t>(products[band], a, even, odd);
          mma<int8_t>(minus_x[band], {kMinusOnes, kMinusOnes, kMinusOnes, kMinusOnes}, even, odd);
        }
      }
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float scale = from_quad_lane(scales.scale[0], 2 * span + row);
        const int zero = from_quad_lane(scales.zero[0], 2 * span + row);
#pragma unroll
        for (int i = 0; i < 2 * kBands; ++i) {
          const int band = i / 2, place = 2 * row + i % 2;
          const int exact = products[band][place] + zero * minus_x[band][place];
          sums[band][place] = fmaf(static_cast<float>(exact), scale, sums[band][place]);
        }
      }
    }
  }
};

// The lanes of a quad take turns at the octets of their rows, so a round is 32 neighbouring inputs.
template <class T, int kSpanInputs>
class Int4Tile : public TileFormat<T, 4> {
 public:
  using Scales = GroupScales;
  static constexpr TileCost kCost = kSpanInputs == kTileInputs ? TileCost{39, 1.8f} : TileCost{100, 2.4f};
  static constexpr int kSpanRounds = kSpanInputs / 32;
  static constexpr bool kInterleaved = true, kIsRare = kSpanInputs < kTileInputs;
  static constexpr float kOutputScale = Int4Codes<T>::kOutputScale;

  __device__ static int place_of(int octet, int pair) { return place_in_round(octet, pair); }

  __device__ Int4Tile(const TileCall& call, const Scales& scales, SharedAddress weights, int k_tile)
      : sides_(call.sides), scales_(scales), weights_(weights), k_tile_(k_tile) {}

  __device__ void begin_span(int span) {
    group_ = sides_.group.divide(k_tile_ * kTileInputs + span * kSpanInputs);
    offset_[0] = offset_[1] = Int4Codes<T>::kPlainOffset;
    if (!sides_.zeros.data) return;
    for (int row = 0; row < 2; ++row)
      offset_[row] = Int4Codes<T>::offset_of(load_shared<int8_t>(scales_.zeros[row] + group_));
  }

  __device__ void end_span() {
    // The dtype decides between loads, since shifting a word into place would take twice the instructions.
    const bool is_wide = sides_.dtype == DType::f32;
    for (int row = 0; row < 2; ++row) {
      const SharedAddress entry = scales_.scales[row] + group_ * sides_.scales.entry_bytes;
      const uint32_t narrow = pinned(load_shared<uint16_t>(entry));
      scale_[row] = unpack(narrow, sides_.dtype).x;
      if (is_wide) scale_[row] = load_shared<float>(entry);
    }
  }

  __device__ void decode(uint32_t (&upper)[4], uint32_t (&lower)[4], int round) {
    if (round % 2 == 0) load_matrices(words_, Swizzled<64>::skip_chunks(weights_, round));
    Int4Codes<T>::decode(upper, words_[round % 2 * 2], offset_[0]);
    Int4Codes<T>::decode(lower, words_[round % 2 * 2 + 1], offset_[1]);
  }

  template <int kN8>
  __device__ void promote(float (&sums)[kN8][4], const float (&span)[kN8][4]) const {
    add_span(sums, span, scale_[0], scale_[1]);
  }

 private:
  const SideArrays& sides_;
  const Scales& scales_;
  const SharedAddress weights_;
  const int k_tile_;
  int group_;
  uint32_t words_[4], offset_[2];
  float scale_[2];
};

}  // namespace decodeops::gemv
