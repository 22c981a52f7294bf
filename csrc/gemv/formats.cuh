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
//
// A unit's scales go from `ScaleCursor::fetch` through PendingScales, while they travel, to Scales.
#pragma once

#include "device/memory.cuh"
#include "device/tile.cuh"
#include "gemv/kernels.h"

namespace decodeops::gemv {

constexpr int kUnitRows = 16;
constexpr int kUnitRowBytes = 128;
using UnitTile = Swizzled<kUnitRowBytes>;

struct UnitPlace {
  int batch, row, end_row;  // Rows from `end_row` on are not read
  int chunk;                // Along K, in units
};

// Each lane takes 32 neighbouring bytes of its rows.
struct WordRuns {
  uint32_t row[2][8];

  __device__ static uint32_t lane_offset() { return UnitTile::offset(quad_id(), 2 * quad_lane()); }

  __device__ explicit WordRuns(SharedAddress source) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 run = load_shared(UnitTile::skip_rows(UnitTile::skip_chunks(source, i % 2), i / 2 * 8));
      uint32_t* words = &row[i / 2][i % 2 * 4];
      words[0] = run.x, words[1] = run.y, words[2] = run.z, words[3] = run.w;
    }
  }
};

// The lanes of a quad take turns at the words of their rows.
struct DealtWords {
  uint32_t row[2][8];

  __device__ static uint32_t lane_offset() { return UnitTile::operand_offset(); }

  __device__ explicit DealtWords(SharedAddress source) {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      uint32_t words[4];
      load_matrices(words, UnitTile::skip_chunks(source, i));
      row[0][i] = words[0], row[1][i] = words[1], row[0][i + 1] = words[2], row[1][i + 1] = words[3];
    }
  }
};

// fp16 or bf16 weights.
template <class T>
struct Plain {
  using Operand = T;
  using Words = WordRuns;
  static constexpr int kInputs = 64, kSpanRounds = 2;
  static constexpr bool kInterleaved = false;
  static constexpr float kOutputScale = 1;

  __device__ static int slot_of(int octet) { return octet % 2 * 4 + octet / 2; }

  struct Params {};
  struct PendingScales {};

  struct ScaleCursor {
    __device__ ScaleCursor(const Params&, const UnitPlace&) {}
    __device__ void prefetch(const Params&, int) const {}
    __device__ PendingScales fetch(const Params&, int) { return {}; }
    __device__ void next_rows(const Params&) {}
  };

  struct Scales {
    __device__ Scales(const Params&, const PendingScales&) {}
  };

  struct Span {
    __device__ Span(const Scales&, int) {}
    __device__ float scale(int) const { return 1; }

    __device__ void decode(uint32_t (&pairs)[4], const Words& words, int row, int round) const {
      for (int i = 0; i < 4; ++i) pairs[i] = words.row[row][4 * round + i];
    }
  };
};

struct Int4Params : Int4Scales {
  Divisor group;
  int scale_bytes;
};

// Signed nibbles with a scale, and perhaps a zero point, for each group. The operands are the exact
// integers, and the scale goes on the sum of a span, which is kSpanInputs long and lies within a group.
template <class T, int kSpanInputs, bool kMayHaveZeros>
struct Int4 {
  using Operand = T;
  using Words = DealtWords;
  using Params = Int4Params;
  static constexpr int kInputs = 256, kSpanRounds = kSpanInputs / 32;
  static constexpr bool kInterleaved = true;
  static constexpr float kOutputScale = 1;

  __device__ static int slot_of(int octet) { return octet; }

  // A quad needs two rows' scales for every span. Its lanes load a quarter each.
  static constexpr int kLoads = kInputs / kSpanInputs / 2;
  struct PendingScales {
    uint32_t bits[kLoads] = {};
    int zero[kLoads] = {};
  };

  class ScaleCursor {
   public:
    __device__ ScaleCursor(const Params& p, const UnitPlace& place) {
      const int row = place.row + quad_id() + quad_lane() % 2 * 8;
      scales_ = static_cast<const char*>(p.scales.data) + row * p.scales.stride[0] * p.scale_bytes;
      zeros_ = p.zeros.data + row * p.zeros.stride[0];
      input_ = place.chunk * kInputs + quad_lane() / 2 * kSpanInputs;
      live_rows_ = place.end_row - row;
    }

    __device__ void prefetch(const Params& p, int k) const {
      if (live_rows_ <= 0 || input_ >= k) return;
      prefetch_line(scales_ + p.group.divide(input_) * p.scale_bytes);
      if (kMayHaveZeros && p.zeros.data) prefetch_line(zeros_ + p.group.divide(input_));
    }

    __device__ PendingScales fetch(const Params& p, int k) {
      PendingScales pending;
#pragma unroll
      for (int i = 0; i < kLoads; ++i, input_ += 2 * kSpanInputs) {
        const bool is_live = live_rows_ > 0 && input_ < k;
        const uint32_t group = p.group.divide(input_);
        const char* scale = scales_ + uint64_t{group} * static_cast<uint32_t>(p.scale_bytes);
        if (is_live && p.scale_bytes == 2) pending.bits[i] = at<uint16_t>(scale);
        if (is_live && p.scale_bytes == 4) pending.bits[i] = at<uint32_t>(scale);
        if (kMayHaveZeros && is_live && p.zeros.data) pending.zero[i] = zeros_[group];
      }
      return pending;
    }

    __device__ void next_rows(const Params& p) {
      scales_ += kUnitRows * p.scales.stride[0] * p.scale_bytes;
      zeros_ += kUnitRows * p.zeros.stride[0];
      input_ &= kInputs - 1;
      live_rows_ -= kUnitRows;
    }

   private:
    const char* scales_;
    const int8_t* zeros_;
    int input_, live_rows_;
  };

  // A nibble placed in the lowest bits of kBase reads as kBase + nibble, so one logic instruction and one
  // addition decode a pair. Flipping the sign bit of q makes the nibble q + 8.
  static constexpr float kBase = kIsHalf<T> ? 1024 : 128;
  static constexpr uint32_t kFlipUp = kIsHalf<T> ? 0x64086408 : 0x43084308;  // Gives q + (kBase + 8)
  // bf16 holds no odd number above 256, so under a positive zero point the addition starts from below.
  static constexpr uint32_t kFlipDown = kFlipUp ^ 0x800F800F;  // Gives q - (kBase + 7)

  struct Scales {
    float scale[kLoads];
    uint32_t offset[kLoads];

    __device__ Scales(const Params& p, const PendingScales& pending) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const float wide = bits_as<float>(pending.bits[i] << (32 - 8 * p.scale_bytes));
        scale[i] = p.dtype == DType::f16 ? unpack<half>(pending.bits[i]).x : wide;
        const float addend = (pending.zero[i] > 0 ? kBase + 7 : -kBase - 8) - pending.zero[i];
        offset[i] = pack<T>(addend, addend);
      }
    }
  };

  class Span {
   public:
    __device__ Span(const Scales& scales, int span) {
      for (int row = 0; row < 2; ++row) {
        scale_[row] = from_quad_lane(scales.scale[span / 2], span % 2 * 2 + row);
        offset_[row] = kMayHaveZeros ? from_quad_lane(scales.offset[span / 2], span % 2 * 2 + row)
                                     : kFlipUp ^ 0x80008000;
        flip_[row] = offset_[row] >> 31 ? kFlipUp : kFlipDown;
      }
    }

    __device__ float scale(int row) const { return scale_[row]; }

    __device__ void decode(uint32_t (&pairs)[4], const Words& words, int row, int round) const {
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
  using Words = WordRuns;
  using Params = Fp4Scales;
  static constexpr int kInputs = 256, kSpanRounds = 4;
  static constexpr bool kInterleaved = true;
  // The scales carry as much of spread_e2m1's factor as fits beside 448.
  static constexpr uint32_t kScaleBoost =
      0x10001u * (kIsHalf<T> ? (15 + 7) << 10 : (127 + 118) << 7);  // 2^7, 2^118
  static constexpr float kOutputScale = kIsHalf<T> ? 0x1p7f : 0x1p8f;

  __device__ static int slot_of(int octet) { return octet % 8 * 4 + octet / 8; }
  // A lane's 64 inputs have one word of scales in each row.
  struct PendingScales {
    uint32_t row[2] = {};
  };

  class ScaleCursor {
   public:
    __device__ ScaleCursor(const Params& p, const UnitPlace& place)
        : row_start_(&element_at(p.scales, place.batch, place.row + quad_id())),
          index_(place.chunk * kInputs / 16 + quad_lane() * 4),
          live_rows_(place.end_row - place.row - quad_id()) {}

    __device__ void prefetch(const Params& p, int k) const {
      const int row = quad_lane() % 2 * 8, index = index_ + quad_lane() / 2 * 32;
      if (row < live_rows_ && index < k / 16) prefetch_line(row_start_ + row * p.scales.stride[1] + index);
    }

    __device__ PendingScales fetch(const Params& p, int k) {
      PendingScales pending;
      const uint8_t* first = row_start_ + static_cast<uint32_t>(index_);
      const int left = static_cast<uint32_t>(k) / 16 - index_;
#pragma unroll
      for (int i = 0; i < 2; ++i, first += 8 * p.scales.stride[1]) {
        if (8 * i < live_rows_ && left >= 4) pending.row[i] = at<uint32_t>(first);
        if (8 * i < live_rows_ && left == 2) pending.row[i] = at<uint16_t>(first);
      }
      index_ += kInputs / 16;
      return pending;
    }

    __device__ void next_rows(const Params& p) {
      row_start_ += kUnitRows * p.scales.stride[1];
      index_ &= kInputs / 16 - 1;
      live_rows_ -= kUnitRows;
    }

   private:
    const uint8_t* row_start_;
    int index_, live_rows_;
  };

  struct Scales {
    uint32_t pairs[2][2];  // [span][row], in fp16

    __device__ Scales(const Params&, const PendingScales& pending) {
      for (int row = 0; row < 2; ++row) {
        pairs[0][row] = fp8_to_halves<e4m3, 0, 1>(pending.row[row]);
        pairs[1][row] = fp8_to_halves<e4m3, 2, 3>(pending.row[row]);
      }
    }
  };

  class Span {
   public:
    __device__ Span(const Scales& scales, int span) {
      for (int row = 0; row < 2; ++row) {
        uint32_t two = scales.pairs[span][row];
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

template <class Span, int kBands>
__device__ inline void add_span(float (&sums)[kBands][4], const float (&span_sums)[kBands][4],
                                const Span& span) {
#pragma unroll
  for (int i = 0; i < 4 * kBands; ++i) {
    sums[i / 4][i % 4] = fmaf(span_sums[i / 4][i % 4], span.scale(i % 4 / 2), sums[i / 4][i % 4]);
  }
}

}  // namespace decodeops::gemv
