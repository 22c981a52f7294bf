// The scales and codes of FP8 and INT8.
#pragma once

#include "device/scaling.cuh"

namespace decodeops {

constexpr float kLargestE4m3 = 448, kLargestInt8 = 127;
constexpr float kLeastMagnitude = 0x1p-100f;  // Keeps a scale and its reciprocal normal

// From the bits of the largest magnitude.
__device__ inline float scale_for(uint32_t largest, bool is_int8, bool as_power_of_two) {
  const float magnitude = bits_as<float>(max(largest, bits_as<uint32_t>(kLeastMagnitude)));
  const float scale =
      divide(magnitude, is_int8 ? kLargestInt8 : kLargestE4m3, is_int8 ? 1 / kLargestInt8 : 1 / kLargestE4m3);
  if (!as_power_of_two || scale != scale) return scale;
  return power_of_two(exponent_field(bits_as<float>(bits_as<int>(scale) - 1)) + 1);
}

// Adding 1.5 * 2^23 rounds to the nearest whole number, and leaves it in the lowest byte.
__device__ inline uint32_t pack_int8(float low, float high) {
  constexpr float kRounder = 0x1.8p23f;
  return __byte_perm(bits_as<uint32_t>(low + kRounder), bits_as<uint32_t>(high + kRounder), 0x40);
}

// The codes of four values. Those that a scale was found from cannot overflow, and are finite unless it is
// NaN.
template <bool kIsInt8, bool kMayOverflow>
__device__ inline uint32_t encode(float4 values, float reciprocal) {
  const auto scaled = [&](float value) {
    value = __fmul_rn(value, reciprocal);
    if (!kIsInt8 || !kMayOverflow) return value;
    return value != value ? 0 : fminf(fmaxf(value, -kLargestInt8), kLargestInt8);
  };
  const auto pair = [&](float low, float high) {
    return kIsInt8 ? pack_int8(scaled(low), scaled(high)) : pack_fp8(scaled(low), scaled(high), DType::e4m3);
  };
  const uint32_t kept = kIsInt8 && reciprocal != reciprocal ? 0 : ~0u;
  return __byte_perm(pair(values.x, values.y), pair(values.z, values.w), 0x5410) & kept;
}

template <bool kIsInt8, bool kMayOverflow>
__device__ inline uint2 encode(const Octet& x, float reciprocal) {
  return {encode<kIsInt8, kMayOverflow>(float4{x[0], x[1], x[2], x[3]}, reciprocal),
          encode<kIsInt8, kMayOverflow>(float4{x[4], x[5], x[6], x[7]}, reciprocal)};
}

}  // namespace decodeops
