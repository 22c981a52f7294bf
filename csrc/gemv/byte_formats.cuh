// The formats of 8-bit weights, and of INT4 weights under an INT8 x.
#pragma once

#include "gemv/bytes.cuh"

namespace decodeops::gemv {

// 8-bit weights as 16-bit operands. Their type changes no register's place, so it is left to run time.
template <class T>
struct Bytes : BlockScaled {
  using Operand = T;
  using Words = DealtOctets;
  using ScaleRows = NoScaleRows;
  static constexpr int kInputs = 128, kSpanRounds = 4;
  static constexpr bool kInterleaved = false, kIsFp4 = false;
  static constexpr float kOutputScale = 1;

  __device__ static int slot_of(int octet) { return octet; }

  struct Scales {
    DType type;

    __device__ Scales(const SideArrays& sides, const ScaleRows&, int) : type(sides.weight_type) {}
  };

  struct Span {
    DType type;

    __device__ explicit Span(DType type) : type(type) {}
    __device__ Span(const Scales& scales, int) : type(scales.type) {}
    __device__ float scale(int) const { return 1; }

    __device__ void decode(uint32_t (&pairs)[4], const Words& words, int row, int round) const {
      const uint4 octet = widen_octet<T>({words.row[row][2 * round], words.row[row][2 * round + 1]}, type);
      pairs[0] = octet.x, pairs[1] = octet.y, pairs[2] = octet.z, pairs[3] = octet.w;
    }
  };

  // With one branch in all, for a kernel that has the registers.
  __device__ static void decode_unit(uint32_t (&a)[2 * kSpanRounds][4], const Words& words, DType type) {
    const auto decode_as = [&](DType known) {
      const Span span(known);
#pragma unroll
      for (int round = 0; round < kSpanRounds; ++round)
        decode_round(a[2 * round], a[2 * round + 1], span, words, round);
    };
    switch (type) {
      case DType::e4m3: return decode_as(DType::e4m3);
      case DType::e5m2: return decode_as(DType::e5m2);
      default: return decode_as(DType::i8);
    }
  }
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
          mma_int8(products[band], a, even, odd);
          mma_int8(minus_x[band], {kMinusOnes, kMinusOnes, kMinusOnes, kMinusOnes}, even, odd);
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

}  // namespace decodeops::gemv
