// The formats of 8-bit weights, and of any weights under an 8-bit x.
#pragma once

#include "device/byte_ptx.cuh"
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
    ByteType type;

    __device__ Scales(const SideArrays& sides, const ScaleRows&, int) : type(sides.weight_type) {}
  };

  struct Span {
    ByteType type;

    __device__ Span(const Scales& scales, int) : type(scales.type) {}
    __device__ float scale(int) const { return 1; }

    __device__ void decode(uint32_t (&pairs)[4], const Words& words, int row, int round) const {
      const uint4 octet = widen_octet<T>({words.row[row][2 * round], words.row[row][2 * round + 1]}, type);
      pairs[0] = octet.x, pairs[1] = octet.y, pairs[2] = octet.z, pairs[3] = octet.w;
    }
  };
};

// The rest serve the narrow kernel alone, and leave x in 8 bits: every block must fetch all of it.
//
//   kLaneBytes     of x that a lane reads in one piece
//   add_unit       adds a unit's product to the sums. `x` has the lane's first piece in each band

// A lane takes 32 neighbouring inputs of both operands.
struct ByteRuns : KeepsByteX {
  using Words = WordRuns<true>;
  using ScaleRows = NoScaleRows;
  using Scales = NoScales;
  static constexpr int kInputs = 128, kLaneBytes = 32;
  static constexpr float kOutputScale = 1;
};

// Hopper's FP8 tensor cores keep only about 14 bits of a sum, so both operands are widened.
struct E4m3ByE4m3 : ByteRuns {
  template <int kBands>
  __device__ static void add_unit(float (&sums)[kBands][4], const Words& words, const Scales&,
                                  const SharedAddress (&x)[kBands]) {
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      uint4 columns[kBands];
#pragma unroll
      for (int band = 0; band < kBands; ++band) columns[band] = load_shared(x[band] + 16 * run);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint2 upper = widen<half, ByteType::e4m3>(words.row[0][4 * run + i]),
                    lower = widen<half, ByteType::e4m3>(words.row[1][4 * run + i]);
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          const uint32_t column[] = {columns[band].x, columns[band].y, columns[band].z, columns[band].w};
          const uint2 b = widen<half, ByteType::e4m3>(column[i]);
          mma<half>(sums[band], {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
        }
      }
    }
  }
};

// A unit's sum is at most 2^21, and so exact in fp32 too.
struct Int8ByInt8 : ByteRuns {
  template <int kBands>
  __device__ static void add_unit(float (&sums)[kBands][4], const Words& words, const Scales&,
                                  const SharedAddress (&x)[kBands]) {
    const auto &upper = words.row[0], &lower = words.row[1];
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      int exact[4] = {};
#pragma unroll
      for (int i = 0; i < 8; i += 4) {
        const uint4 b = load_shared(x[band] + 4 * i);
        mma_int8(exact, {upper[i], lower[i], upper[i + 1], lower[i + 1]}, b.x, b.y);
        mma_int8(exact, {upper[i + 2], lower[i + 2], upper[i + 3], lower[i + 3]}, b.z, b.w);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[band][i] += static_cast<float>(exact[i]);
    }
  }
};

// In the upper half of a byte, a nibble is an INT8 of 16 times its value. A zero point need not fit a byte
// together with the codes, so it goes on the sum of x, which a second MMA gives. Groups are multiples of 128.
struct Int4ByInt8 : KeepsByteX {
  using Words = DealtWords;
  using ScaleRows = Int4<half, 128, true>::ScaleRows;
  static constexpr int kInputs = 256, kLaneBytes = 8;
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
