// Host models of csrc/device/byte_ptx.cuh.
#pragma once

#include "device/ptx.cuh"

namespace decodeops {

inline void copy_word_async(SharedAddress to, const void* from, bool is_live) {
  copy_async<4>(to, from, is_live);
}

uint2 convert_e4m3(uint32_t word);  // Never called, since the emulator's GPU does not convert FP8

inline void mma_int8(int (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  struct Fragments {
    uint32_t a[4], b[2];
  };
  const auto value = [](uint32_t word, int k) { return int{static_cast<int8_t>(word >> k % 4 * 8)}; };
  const emulator::Gathered lanes(Fragments{{a[0], a[1], a[2], a[3]}, {b0, b1}});
  const int quad = emulator::lane() / 4, column = emulator::lane() % 4 * 2;
  for (int k = 0; k < 32; ++k) {
    const uint32_t* rows = lanes[4 * quad + k % 16 / 4].a + k / 16 * 2;
    for (int j = 0; j < 2; ++j) {
      const int right = value(lanes[4 * (column + j) + k % 16 / 4].b[k / 16], k);
      c[j] += value(rows[0], k) * right, c[2 + j] += value(rows[1], k) * right;
    }
  }
}

}  // namespace decodeops
