// The draw is a race. Each token draws an exponential time and divides it by its weight, and the first to
// arrive wins, which it does with just its probability. See docs/sampling-kernel.md.
#pragma once

#include "device/philox.cuh"
#include "sampling/settings.cuh"
#include "sampling/tokens.cuh"
#include "sampling/weights.cuh"

namespace decodeops::sampling {

struct RandomBits {
  uint32_t of_token[kQuadSize];
};

// A token's time depends on nothing but the seed, the offset, its index and its weight.
__device__ inline RandomBits random_bits(const Settings& settings, uint32_t quad) {
  return bits_as<RandomBits>(philox(settings.seed, {quad, 0, settings.offset.x, settings.offset.y}));
}

// -ln(1 - u) for a uniform u. Unlikely tokens win only with tiny times, which a logarithm near 1 would blur.
__device__ inline float exponential(uint32_t bits) {
  const float u = fminf(fmaf(static_cast<float>(bits), 0x1p-32f, 0x1p-33f), 1 - 0x1p-24f);
  const float series = fmaf(fmaf(fmaf(fmaf(0.2f, u, 0.25f), u, 1.0f / 3), u, 0.5f), u, 1);
  return u < 0.0625f ? u * series : -kLn2 * fast_log2(1 - u);
}

__device__ inline float log2_speed(float log2_weight, uint32_t bits) {
  return log2_weight - fast_log2(exponential(bits));
}

// A float's bits are a rough logarithm, at most 0.087 too small. And -ln(1 - u) is at least u, and close to
// it in a fast token. So their difference is cheap, orders fast tokens nearly as their speeds do, and bounds
// them.
__device__ inline int rough_time(uint32_t bits) { return bits_as<int>(static_cast<float>(bits)); }
__device__ inline int rough_speed(float weight, int time) { return bits_as<int>(weight) - time; }

// From the upper half of a rough speed.
__device__ inline float log2_speed_bound(int16_t rough) { return (rough + 1) * 0x1p-7f + 32.09f; }

}  // namespace decodeops::sampling
