// How each weight format becomes MMA operands.
//
// Weights are the A operand, and a lane uses its words of a unit in rounds. In a round it decodes an octet of
// neighbouring inputs from both of its rows, which feeds two MMAs. A sum does not care about order, so each
// format takes inputs in the order that is cheapest to decode, and x is arranged to follow:
//
//   kInputs        inputs in a unit
//   kSpanRounds    rounds that are summed before `Span::scale` is applied
//   slot_of(i)     4 * round + quad lane that takes the unit's i-th octet
//   kInterleaved   an octet is decoded in the pairs 04 15 26 37, rather than 01 23 45 67
//   kOutputScale   undoes a constant factor that decoding leaves in
//
// ScaleRows points a lane at its rows of a ScaleWindow, and Scales holds what it reads there for one unit.
#pragma once

#include "device/memory.cuh"
#include "gemv/scales.cuh"
#include "gemv/units.cuh"

namespace decodeops::gemv {

// For the formats that have nothing in a ScaleWindow.
struct NoScaleRows {
  NoScaleRows() = default;
  __device__ NoScaleRows(const SideArrays&, const ScaleWindow&, int) {}
  __device__ void next_tile(const SideArrays&) {}
};

struct NoScales {
  __device__ NoScales(const SideArrays&, const NoScaleRows&, int) {}
};

// The formats of byte_formats.cuh derive from these.
struct BlockScaled {};               // ByteOperands' scales go on each unit's sums
struct KeepsByteX : BlockScaled {};  // And x stays in 8 bits

template <class Format>
constexpr bool kIsBlockScaled = std::is_base_of_v<BlockScaled, Format>;
template <class Format>
constexpr bool kKeepsByteX = std::is_base_of_v<KeepsByteX, Format>;

// fp16 or bf16 weights.
template <class T>
struct Plain {
  using Operand = T;
  using Words = WordRuns<false>;
  using ScaleRows = NoScaleRows;
  using Scales = NoScales;
  static constexpr int kInputs = 64, kSpanRounds = 2;
  static constexpr bool kInterleaved = false, kIsFp4 = false;
  static constexpr float kOutputScale = 1;

  __device__ static int slot_of(int octet) { return octet; }

  struct Span {
    __device__ Span(const Scales&, int) {}
    __device__ float scale(int) const { return 1; }

    __device__ void decode(uint32_t (&pairs)[4], const Words& words, int row, int round) const {
      for (int i = 0; i < 4; ++i) pairs[i] = words.row[row][4 * round + i];
    }
  };
};

// Signed nibbles with a scale, and perhaps a zero point, for each group. The operands are the exact
// integers, and the scale goes on the sum of a span, which is kSpanInputs long and lies within a group.
template <class T, int kSpanInputs, bool kMayHaveZeros>
struct Int4 {
  using Operand = T;
  using Words = DealtWords;
  static constexpr int kInputs = 256, kSpanRounds = kSpanInputs / 32;
  static constexpr bool kInterleaved = true, kIsFp4 = false;

  // With its sign bit flipped a nibble is q + 8. Alone in either half of T's low byte it reads as a subnormal
  // in proportion to that, and one FMA brings it to (q - zero) / kOutputScale.
  static constexpr int kLargestExponent = kIsHalf<T> ? 15 : 127;
  static constexpr float kOutputScale = kIsHalf<T> ? 0x1p9f : 0x1p6f;
  static constexpr uint32_t kMinusEight = pair_of_powers<T>(kIsHalf<T> ? 3 - 9 : 3 - 6) | 0x80008000;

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
        const float addend = (-8 - zero[i]) / kOutputScale;
        offset[i] = pack<T>(addend, addend);
      }
    }
  };

  class Span {
   public:
    __device__ Span(const Scales& scales, int span) {
      for (int row = 0; row < 2; ++row) {
        scale_[row] = from_quad_lane(scales.scale[span / 2], span % 2 * 2 + row);
        offset_[row] =
            kMayHaveZeros ? from_quad_lane(scales.offset[span / 2], span % 2 * 2 + row) : kMinusEight;
      }
    }

    __device__ float scale(int row) const { return scale_[row]; }

    __device__ void decode(uint32_t (&pairs)[4], const Words& words, int row, int round) const {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int place = i % 2 * 4;
        const uint32_t nibbles =
            mask_and_flip(words.row[row][round] >> i / 2 * 8, 0x000F000F << place, 0x00080008 << place);
        pairs[i] = fma_pairs<T>(nibbles, pair_of_powers<T>(kLargestExponent - place), offset_[row]);
      }
    }

   private:
    float scale_[2];
    uint32_t offset_[2];
  };
};

// Whether INT4's scales change within 128 inputs, so that it needs spans of 32.
constexpr bool has_short_groups(int group_size, int k) { return group_size % 128 != 0 && group_size < k; }

// e2m1 codes with an e4m3 scale for every 16. Their product has at most 6 significant bits, so the scale
// can go on the operand and lose nothing.
template <class T>
struct Fp4 {
  using Operand = T;
  using Words = WordRuns<true>;

  static constexpr int kInputs = 256, kSpanRounds = 4;
  static constexpr bool kInterleaved = true, kIsFp4 = true;
  // The scales carry as much of spread_e2m1's factor as fits beside 448.
  static constexpr uint32_t kScaleBoost = pair_of_powers<T>(kIsHalf<T> ? 7 : 118);
  static constexpr float kOutputScale = kIsHalf<T> ? 0x1p7f : 0x1p8f;

  __device__ static int slot_of(int octet) { return octet % 8 * 4 + octet / 8; }
  // A lane's 64 inputs have one word of scales in each of its rows. Rows are aligned to words, so two that
  // are 8 apart start alike within a piece.
  struct ScaleRows {
    SharedAddress upper = 0;

    ScaleRows() = default;
    __device__ ScaleRows(const SideArrays& sides, const ScaleWindow& window, int first_row)
        : upper(pinned(window.scales_of(sides, first_row + quad_id()) + 4 * quad_lane())) {}

    __device__ void next_tile(const SideArrays& sides) { upper += kUnitRows * sides.scales.pitch; }
  };

  struct Scales {
    uint32_t row[2];

    __device__ Scales(const SideArrays& sides, const ScaleRows& rows, int chunk) {
      for (int i = 0; i < 2; ++i)
        row[i] = load_shared<uint32_t>(rows.upper + 8 * i * sides.scales.pitch + chunk * (kInputs / 16));
    }
  };

  class Span {
   public:
    __device__ Span(const Scales& scales, int span) {
      for (int row = 0; row < 2; ++row) {
        const uint32_t word = scales.row[row];
        uint32_t two = span == 0 ? fp8_to_halves<e4m3, 0, 1>(word) : fp8_to_halves<e4m3, 2, 3>(word);
        if constexpr (!kIsHalf<T>) two = pack<T>(unpack<half>(two).x, unpack<half>(two).y);
        scales_[row] = bits_as<PairOf<T>>(multiply_pairs<T>(two, kScaleBoost));
      }
    }

    __device__ float scale(int) const { return 1; }

    __device__ void decode(uint32_t (&pairs)[4], const Words& words, int row, int round) const {
      const T scale = round % 4 < 2 ? scales_[row].x : scales_[row].y;
      spread_e2m1<T>(pairs, words.row[row][round]);
      for (uint32_t& pair : pairs) pair = multiply_pairs<T>(pair, bits_as<uint32_t>(PairOf<T>(scale, scale)));
    }

   private:
    PairOf<T> scales_[2];
  };
};

// The A operands of a round's two MMAs.
template <class Span, class Words>
__device__ inline void decode_round(uint32_t (&first)[4], uint32_t (&second)[4], const Span& span,
                                    const Words& words, int round) {
  uint32_t upper[4], lower[4];
  span.decode(upper, words, 0, round);
  span.decode(lower, words, 1, round);
  first[0] = upper[0], first[1] = lower[0], first[2] = upper[1], first[3] = lower[1];
  second[0] = upper[2], second[1] = lower[2], second[2] = upper[3], second[3] = lower[3];
}

template <int kBands>
__device__ inline void add_span(float (&sums)[kBands][4], const float (&span_sums)[kBands][4],
                                float upper_scale, float lower_scale) {
#pragma unroll
  for (int i = 0; i < 4 * kBands; ++i) {
    sums[i / 4][i % 4] =
        fmaf(span_sums[i / 4][i % 4], i % 4 < 2 ? upper_scale : lower_scale, sums[i / 4][i % 4]);
  }
}

}  // namespace decodeops::gemv
