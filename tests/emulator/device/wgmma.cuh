// Host model of csrc/device/ptx/wgmma.cuh. A product reads B, and writes d, only at its wait.
#pragma once

#include <array>
#include <vector>

#include "device/tma.cuh"

namespace decodeops {

inline bool has_wgmma() { return emulator::is_hopper; }

inline void wgmma_fence() {}
inline void wgmma_commit() { emulator::commit_products(); }
inline void fence_async_proxy() {}

template <int kPending>
void wgmma_wait() {
  emulator::finish_products(kPending);
  if (has_wgmma()) __syncwarp();
}

template <class T, int kCount>
void fence_registers(T (&)[kCount][4]) {}

// The value of every bit pattern of T.
template <class T>
const std::vector<float> kValuesOf = [] {
  std::vector<float> values(1 << 8 * sizeof(T));
  for (uint32_t bits = 0; bits < values.size(); ++bits) {
    T value;
    std::memcpy(static_cast<void*>(&value), &bits, sizeof(T));
    values[bits] = static_cast<float>(value);
  }
  return values;
}();

template <class T, bool kAccumulate, bool kTransposed = false, class Accumulator, int kN8>
void wgmma(Accumulator (&d)[kN8][4], const uint32_t (&a)[4], uint64_t b) {
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint8_t>;
  constexpr int kPerWord = 4 / sizeof(T), kK = 8 * kPerWord;
  const float* values = kValuesOf<T>.data();
  const int quad = emulator::lane() / 4, first_column = emulator::lane() % 4 * 2;

  const emulator::Gathered lanes(std::array{a[0], a[1], a[2], a[3]});
  float rows[2][kK];
  for (int i = 0; i < 2 * kK; ++i) {
    const int row = i / kK, k = i % kK, word = k / kPerWord;
    rows[row][k] =
        values[Bits(lanes[4 * quad + word % 4][word / 4 * 2 + row] >> k % kPerWord * 8 * sizeof(T))];
  }

  if (b >> 62 != 1) __builtin_trap();  // Only the 128-byte swizzle is modelled
  const auto field = [&](int shift) { return SharedAddress((b >> shift & 0x3FFF) * 16); };
  const SharedAddress start = field(0), leading = field(16), stride = field(32);
  emulator::queue_product([=, &d] {
    for (int i = 0; i < 2 * kN8; ++i) {
      const int n = i / 2 * 8 + first_column + i % 2;
      double upper = kAccumulate ? d[i / 2][i % 2] : 0, lower = kAccumulate ? d[i / 2][2 + i % 2] : 0;
      for (int k = 0; k < kK; ++k) {
        const SharedAddress offset = kTransposed
                                         ? k / 8 * stride + k % 8 * 128 + n / 64 * leading + n % 64 * 2
                                         : n / 8 * stride + n % 8 * 128 + k * sizeof(T);
        const double right = values[*reinterpret_cast<const Bits*>(swizzled(start + offset, 128))];
        upper += rows[0][k] * right, lower += rows[1][k] * right;
      }
      d[i / 2][i % 2] = static_cast<Accumulator>(upper),
                   d[i / 2][2 + i % 2] = static_cast<Accumulator>(lower);
    }
  });
}

// Unlike the hardware, it reads `a` at once.
template <class T, bool kAccumulate, bool kTransposed = false, class Accumulator, int kN8>
void shared_wgmma(Accumulator (&d)[kN8][4], uint64_t a, uint64_t b) {
  const SharedAddress start = (a & 0x3FFF) * 16, stride = (a >> 32 & 0x3FFF) * 16;
  uint16_t halves[8];
  for (int i = 0; i < 8; ++i) {
    const int m = threadIdx.x / 32 % 4 * 16 + i / 2 % 2 * 8 + emulator::lane() / 4;
    const int k = i / 4 * 8 + emulator::lane() % 4 * 2 + i % 2;
    const SharedAddress offset =
        kTransposed ? k / 8 * stride + k % 8 * 128 + m * 2 : m / 8 * stride + m % 8 * 128 + k * 2;
    halves[i] = *reinterpret_cast<const uint16_t*>(swizzled(start + offset, 128));
  }
  uint32_t words[4];
  std::memcpy(words, halves, sizeof(words));
  wgmma<T, kAccumulate, kTransposed>(d, words, b);
}

}  // namespace decodeops
