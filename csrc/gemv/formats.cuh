// How each weight format becomes MMA operands.
//
// Weights are the A operand, and move in units of 16 rows by 128 bytes. A lane gets 16 words of a unit: 8
// for row quad_id() and 8 for the row 8 below. They are used in rounds. In a round each lane decodes an octet
// of neighbouring inputs from both rows, which feeds two MMAs. A sum does not care about order, so each
// format takes inputs in the order that is cheapest to decode, and x is arranged to follow:
//
//   kInputs        inputs in a unit
//   kSpanRounds    rounds that are summed before `Span::scale` is applied
//   slot_of(i)     4 * round + quad lane that takes the unit's i-th octet
//   kInterleaved   an octet is decoded in the pairs 04 15 26 37, rather than 01 23 45 67
//   kOutputScale   undoes a constant factor that decoding leaves in
#pragma once

#include "device/memory.cuh"
#include "device/tile.cuh"
#include "gemv/kernels.h"

namespace decodeops::gemv {

constexpr int kUnitRows = 16;
constexpr int kUnitRowBytes = 128;
using UnitTile = SwizzledTile<kUnitRowBytes>;

struct UnitPlace {
  int batch, row, end_row;  // Rows from `end_row` on are not read
  int chunk;                // Along K, in units
};

struct UnitWords {
  uint32_t row[2][8];

  // Each lane takes 32 neighbouring bytes of its rows.
  __device__ void read_runs(UnitTile tile) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 run = at<uint4>(tile.chunk(quad_id() + i / 2 * 8, 2 * quad_lane() + i % 2));
      uint32_t* words = &row[i / 2][i % 2 * 4];
      words[0] = run.x, words[1] = run.y, words[2] = run.z, words[3] = run.w;
    }
  }

  // The lanes of a quad take turns at the words of their rows.
  __device__ void read_dealt(UnitTile tile) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t words[4];
      tile.load_operand(words, i);
      row[0][2 * i] = words[0], row[1][2 * i] = words[1], row[0][2 * i + 1] = words[2],
                 row[1][2 * i + 1] = words[3];
    }
  }
};

// fp16 or bf16 weights.
template <class T>
struct Plain {
  using Operand = T;
  struct Params {};
  struct Scales {};
  static constexpr int kInputs = 64, kSpanRounds = 2;
  static constexpr bool kInterleaved = false;
  static constexpr float kOutputScale = 1;

  __device__ static int slot_of(int octet) { return octet % 2 * 4 + octet / 2; }
  __device__ static void read(UnitWords& words, UnitTile tile) { words.read_runs(tile); }
  __device__ static Scales fetch_scales(const Params&, const UnitPlace&, int) { return {}; }
  __device__ static void prefetch_scales(const Params&, int, int, int, int) {}

  struct Span {
    __device__ Span(const Params&, const Scales&, int) {}
    __device__ float scale(int) const { return 1; }

    __device__ void decode(uint32_t (&pairs)[4], const UnitWords& words, int row, int round) const {
      for (int i = 0; i < 4; ++i) pairs[i] = words.row[row][4 * round + i];
    }
  };
};

__device__ inline void prefetch_range(const void* first, const void* last) {
#pragma unroll 1
  for (auto line = reinterpret_cast<uintptr_t>(first) & ~uintptr_t{63};
       line <= reinterpret_cast<uintptr_t>(last); line += 64) {
    prefetch_line(reinterpret_cast<const void*>(line));
  }
}

struct Int4Params : Int4Scales {
  Divisor group;
};

// Signed nibbles with a scale, and perhaps a zero point, for each group. The operands are the exact
// integers, and the scale goes on the sum of a span, which is kSpanInputs long and lies within a group.
template <class T, int kSpanInputs>
struct Int4 {
  using Operand = T;
  using Params = Int4Params;
  static constexpr int kInputs = 256, kSpanRounds = kSpanInputs / 32;
  static constexpr bool kInterleaved = true;
  static constexpr float kOutputScale = 1;

  __device__ static int slot_of(int octet) { return octet; }
  __device__ static void read(UnitWords& words, UnitTile tile) { words.read_dealt(tile); }

  // A quad needs two rows' scales for every span. Its lanes load a quarter each.
  static constexpr int kLoads = kInputs / kSpanInputs / 2;
  struct Scales {
    uint32_t bits[kLoads] = {};
    int zero[kLoads] = {};
  };

  __device__ static Scales fetch_scales(const Params& p, const UnitPlace& place, int k) {
    Scales scales;
    const int row = place.row + quad_id() + quad_lane() % 2 * 8;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int input = place.chunk * kInputs + (2 * i + quad_lane() / 2) * kSpanInputs;
      if (row >= place.end_row || input >= k) continue;
      const int group = p.group.divide(input);
      const void* scale = scale_at(p, row, group);
      scales.bits[i] = p.dtype == DType::f32 ? at<uint32_t>(scale) : at<uint16_t>(scale);
      if (p.zeros.data) scales.zero[i] = element_at(p.zeros, row, group);
    }
    return scales;
  }

  __device__ static void prefetch_scales(const Params& p, int, int row, int first_input, int last_input) {
    const int first = p.group.divide(first_input), last = p.group.divide(last_input);
    if (p.scales.stride[1] == 1) prefetch_range(scale_at(p, row, first), scale_at(p, row, last));
    if (p.zeros.data && p.zeros.stride[1] == 1) {
      prefetch_range(&element_at(p.zeros, row, first), &element_at(p.zeros, row, last));
    }
  }

  // A nibble placed in the lowest bits of kBase reads as kBase + nibble, so one logic instruction and one
  // addition decode a pair. Flipping the sign bit of q makes the nibble q + 8.
  class Span {
    static constexpr float kBase = kIsHalf<T> ? 1024 : 128;
    static constexpr uint32_t kFlipUp = kIsHalf<T> ? 0x64086408 : 0x43084308;  // Gives kBase + 8 + q
    // bf16 holds no odd number above 256, so a positive zero point starts from q - (kBase + 7) instead.
    static constexpr uint32_t kFlipDown = kFlipUp ^ 0x800F800F;

   public:
    __device__ Span(const Params& p, const Scales& scales, int span) {
      const uint32_t bits = scales.bits[span / 2];
      const float scale = p.dtype == DType::f32 ? bits_as<float>(bits) : unpack(bits, p.dtype).x;
      const int holder = quad_id() * 4 + span % 2 * 2;
      for (int row = 0; row < 2; ++row) {
        scale_[row] = from_lane(scale, holder + row);
        flip_[row] = kFlipUp;
        offset_[row] = kFlipUp ^ 0x80008000;
      }
      if (!p.zeros.data) return;
      const int zero = scales.zero[span / 2];
      const float offset = (zero > 0 ? kBase + 7 : -kBase - 8) - zero;
      for (int row = 0; row < 2; ++row) {
        offset_[row] = from_lane(pack<T>(offset, offset), holder + row);
        flip_[row] = offset_[row] >> 31 ? kFlipUp : kFlipDown;
      }
    }

    __device__ float scale(int row) const { return scale_[row]; }

    __device__ void decode(uint32_t (&pairs)[4], const UnitWords& words, int row, int round) const {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[i] =
            add_pairs<T>(mask_and_flip(words.row[row][round] >> 4 * i, 0x000F000F, flip_[row]), offset_[row]);
      }
    }

   private:
    float scale_[2];
    uint32_t flip_[2], offset_[2];
  };

 private:
  __device__ static const void* scale_at(const Params& p, int row, int group) {
    const int64_t index = row * p.scales.stride[0] + group * p.scales.stride[1];
    return static_cast<const char*>(p.scales.data) + (p.dtype == DType::f32 ? 4 * index : 2 * index);
  }
};

// Eight e2m1 codes as four interleaved pairs. A code's three magnitude bits, moved to where T's exponent
// meets its mantissa, give its value times 2^-14 in fp16 and 2^-126 in bf16, subnormals included.
// Two codes at a time first get their signs at the right distance from their magnitudes.
template <class T>
__device__ inline void spread_e2m1(uint32_t (&pairs)[4], uint32_t codes) {
  if constexpr (kIsHalf<T>) {
    constexpr uint32_t kKeep = 0x8E008E00;
    const uint32_t even = select_bits(0x07070707, codes, codes << 3),
                   odd = select_bits(0x80808080, codes, codes >> 3);
    pairs[0] = even << 9 & kKeep, pairs[1] = odd << 8 & kKeep, pairs[2] = even << 1 & kKeep,
    pairs[3] = odd & kKeep;
  } else {
    constexpr uint32_t kKeep = 0x81C081C0;
    const uint32_t low = select_bits(0x00770077, codes, codes << 6),
                   high = select_bits(0x88008800, codes, codes >> 6);
    pairs[0] = low << 6 & kKeep, pairs[1] = low << 2 & kKeep, pairs[2] = high << 4 & kKeep,
    pairs[3] = high & kKeep;
  }
}

// e2m1 codes with an e4m3 scale for every 16. Their product has at most 6 significant bits, so the scale
// can go on the operand and lose nothing.
template <class T>
struct Fp4 {
  using Operand = T;
  using Params = Fp4Scales;
  static constexpr int kInputs = 256, kSpanRounds = 4;
  static constexpr bool kInterleaved = true;
  // The scales carry as much of spread_e2m1's factor as fits beside 448.
  static constexpr float kScaleBoost = kIsHalf<T> ? 0x1p7f : 0x1p118f;
  static constexpr float kOutputScale = kIsHalf<T> ? 0x1p7f : 0x1p8f;

  __device__ static int slot_of(int octet) { return octet % 8 * 4 + octet / 8; }
  __device__ static void read(UnitWords& words, UnitTile tile) { words.read_runs(tile); }

  struct Scales {
    uint32_t row[2] = {};
  };

  __device__ static Scales fetch_scales(const Params& p, const UnitPlace& place, int k) {
    Scales scales;
    const int input = place.chunk * kInputs + quad_lane() * 64;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = place.row + quad_id() + 8 * i;
      if (row >= place.end_row || input >= k) continue;
      const uint8_t* first = &element_at(p.scales, place.batch, row) + input / 16;
      scales.row[i] = input + 64 <= k ? at<uint32_t>(first) : at<uint16_t>(first);
    }
    return scales;
  }

  __device__ static void prefetch_scales(const Params& p, int batch, int row, int first_input,
                                         int last_input) {
    const uint8_t* scales = &element_at(p.scales, batch, row);
    prefetch_range(scales + first_input / 16, scales + last_input / 16);
  }

  class Span {
   public:
    __device__ Span(const Params&, const Scales& scales, int span) {
      for (int row = 0; row < 2; ++row) {
        const uint32_t word = scales.row[row];
        uint32_t two = span == 0 ? fp8_to_halves<e4m3, 0, 1>(word) : fp8_to_halves<e4m3, 2, 3>(word);
        if constexpr (!kIsHalf<T>) two = pack<T>(unpack<half>(two).x, unpack<half>(two).y);
        scales_[row] = bits_as<PairOf<T>>(multiply_pairs<T>(two, pack<T>(kScaleBoost, kScaleBoost)));
      }
    }

    __device__ float scale(int) const { return 1; }

    __device__ void decode(uint32_t (&pairs)[4], const UnitWords& words, int row, int round) const {
      const T scale = round % 4 < 2 ? scales_[row].x : scales_[row].y;
      spread_e2m1<T>(pairs, words.row[row][round]);
      for (uint32_t& pair : pairs) pair = multiply_pairs<T>(pair, bits_as<uint32_t>(PairOf<T>(scale, scale)));
    }

   private:
    PairOf<T> scales_[2];
  };
};

// The A operands of a round's two MMAs.
template <class Span>
__device__ inline void decode_round(uint32_t (&first)[4], uint32_t (&second)[4], const Span& span,
                                    const UnitWords& words, int round) {
  uint32_t upper[4], lower[4];
  span.decode(upper, words, 0, round);
  span.decode(lower, words, 1, round);
  first[0] = upper[0], first[1] = lower[0], first[2] = upper[1], first[3] = lower[1];
  second[0] = upper[2], second[1] = lower[2], second[2] = upper[3], second[3] = lower[3];
}

}  // namespace decodeops::gemv
