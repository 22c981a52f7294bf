// Integer and bit arithmetic, and constants.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstring>

#include "device/ptx.cuh"

namespace decodeops {

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

template <class T>
__host__ __device__ constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
__host__ __device__ constexpr T round_up(T a, T multiple) {
  return ceil_div(a, multiple) * multiple;
}

// The bits that it takes to number so many things.
constexpr int ceil_log2(int count) {
  int bits = 0;
  while (int64_t{1} << bits < count) ++bits;
  return bits;
}

template <class To, class From>
__device__ inline To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// (bits & mask) ^ flip
__device__ inline uint32_t mask_and_flip(uint32_t bits, uint32_t mask, uint32_t flip) {
  return logic3<(0xF0 & 0xCC) ^ 0xAA>(bits, mask, flip);
}

// Takes `set` where the mask is 1, and `clear` where it is 0.
__device__ inline uint32_t select_bits(uint32_t mask, uint32_t set, uint32_t clear) {
  return logic3<(0xF0 & 0xCC) | (0x0F & 0xAA)>(mask, set, clear);
}

// The exponent field of a float that is not negative, and the power of two that has a given field.
__device__ inline int exponent_field(float x) { return bits_as<int>(x) >> 23; }
__device__ inline float power_of_two(int field) { return bits_as<float>(field << 23); }

// Division of a non-negative int by a multiplication and a shift. The GPU has no integer divider.
struct Divisor {
  int value = 1;
  uint32_t multiplier = 1u << 31;
  int shift = 31;

  Divisor() = default;
  explicit Divisor(int divisor) : value(divisor), shift(31 + ceil_log2(divisor)) {
    multiplier = static_cast<uint32_t>(ceil_div<uint64_t>(uint64_t{1} << shift, divisor));
  }

  __device__ int divide(int n) const {
    return static_cast<int>(uint64_t{static_cast<uint32_t>(n)} * multiplier >> shift);
  }
};

}  // namespace decodeops
