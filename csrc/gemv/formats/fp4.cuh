// e2m1 codes with an e4m3 scale for every 16. Their product has at most 6 significant bits, so the scale
// can go on the operand and lose nothing.
#pragma once

#include "gemv/formats/tile.cuh"
#include "gemv/formats/unit.cuh"

namespace decodeops::gemv {

template <class T>
struct Fp4Codes {
  static constexpr float kOutputScale = kIsHalf<T> ? 0x1p7f : 0x1p8f;

  // Of two scales in fp16. They carry as much of spread_e2m1's factor as fits beside 448.
  __device__ static PairOf<T> factors(uint32_t scales) {
    if constexpr (!kIsHalf<T>) scales = pack<T>(unpack<half>(scales).x, unpack<half>(scales).y);
    return bits_as<PairOf<T>>(multiply_pairs<T>(scales, pair_of_powers<T>(kIsHalf<T> ? 7 : 118)));
  }

  // Gives the pairs 04 15 26 37.
  __device__ static void decode(uint32_t (&pairs)[4], uint32_t codes, T factor) {
    spread_e2m1<T>(pairs, codes);
    for (uint32_t& pair : pairs) pair = multiply_pairs<T>(pair, bits_as<uint32_t>(PairOf<T>(factor, factor)));
  }
};

template <class T>
struct Fp4 {
  using Operand = T;
  using Words = WordRuns<true>;

  static constexpr int kInputs = 256, kSpanRounds = 4;
  static constexpr bool kInterleaved = true, kIsFp4 = true;
  static constexpr float kOutputScale = Fp4Codes<T>::kOutputScale;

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
        scales_[row] = Fp4Codes<T>::factors(span == 0 ? fp8_to_halves<e4m3, 0, 1>(word)
                                                      : fp8_to_halves<e4m3, 2, 3>(word));
      }
    }

    __device__ float scale(int) const { return 1; }

    __device__ void decode(uint32_t (&pairs)[4], const Words& words, int row, int round) const {
      Fp4Codes<T>::decode(pairs, words.row[row][round], round % 4 < 2 ? scales_[row].x : scales_[row].y);
    }

   private:
    PairOf<T> scales_[2];
  };
};

// A lane takes 32 neighbouring inputs of its rows, so that it needs only two scales for each.
template <class T>
class Fp4Tile : public TileFormat<T, 4> {
 public:
  using Scales = GroupScales;
  static constexpr TileCost kCost = {88, 1.7f};
  static constexpr bool kInterleaved = true;
  static constexpr float kOutputScale = Fp4Codes<T>::kOutputScale;

  __device__ static int place_of(int octet, int pair) {
    return place_in_round(octet % 4 * 4 + octet / 4, pair);
  }

  __device__ static uint32_t lane_offset(const Scheduler& scheduler, int warp) {
    return Fp4Tile::offset_of(scheduler, row_of_quad(scheduler, warp, quad_id(), 0), quad_lane());
  }

  __device__ Fp4Tile(const TileCall& call, const Scales& scales, SharedAddress weights, int k_tile)
      : rows_{weights, call.scheduler.is_stacked ? weights + 64 * call.scheduler.part_rows : weights ^ 64} {
    for (int row = 0; row < 2; ++row) {
      const auto two =
          load_shared<uint16_t>(scales.scales[row] + k_tile * (kTileInputs / 16) + 2 * quad_lane());
      factors_[row] = Fp4Codes<T>::factors(fp8_to_halves<e4m3, 0, 1>(two));
    }
  }

  __device__ void decode(uint32_t (&upper)[4], uint32_t (&lower)[4], int round) {
    for (int row = 0; row < 2 && round % 2 == 0; ++row)
      words_[row] = load_shared<uint2>(rows_[row] + 4 * round);
    Fp4Codes<T>::decode(upper, round % 2 ? words_[0].y : words_[0].x,
                        round < 2 ? factors_[0].x : factors_[0].y);
    Fp4Codes<T>::decode(lower, round % 2 ? words_[1].y : words_[1].x,
                        round < 2 ? factors_[1].x : factors_[1].y);
  }

  template <int kN8>
  __device__ void promote(float (&sums)[kN8][4], const float (&span)[kN8][4]) const {
    add_span(sums, span, 1, 1);
  }

 private:
  const SharedAddress rows_[2];
  uint2 words_[2];
  PairOf<T> factors_[2];
};

}  // namespace decodeops::gemv
