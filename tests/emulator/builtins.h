// Host models of the keywords and functions that nvcc gives every kernel.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cfenv>
#include <cmath>
#include <cstring>

#include "block.h"

#undef __launch_bounds__
#undef __grid_constant__
#undef __maxnreg__
#define __launch_bounds__(...)
#define __grid_constant__
#define __maxnreg__(...)

namespace emulator {

// What each lane of the warp passed in.
template <class T>
class Gathered {
 public:
  explicit Gathered(const T& mine) {
    static_assert(sizeof(T) <= sizeof(Contribution));
    Contribution contribution;
    std::memcpy(contribution.bytes, &mine, sizeof(T));
    lanes_ = exchange(contribution);
  }

  const T& operator[](unsigned lane) const { return *reinterpret_cast<const T*>(lanes_[lane % 32].bytes); }

 private:
  const Contribution* lanes_;
};

inline int lane() { return threadIdx.x % 32; }

}  // namespace emulator

inline void __syncthreads() { emulator::sync_block(); }
inline void __nanosleep(unsigned) {}
inline void __threadfence() {}
inline void __syncwarp() { emulator::exchange({}); }

template <class T>
T __shfl_sync(unsigned, T value, int lane, int width = 32) {
  return emulator::Gathered(value)[emulator::lane() / width * width + lane % width];
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, emulator::lane() ^ bits);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, emulator::lane() - (emulator::lane() < distance ? 0 : distance));
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  const emulator::Gathered votes(vote);
  unsigned bits = 0;
  for (unsigned lane = 0; lane < 32; ++lane) bits |= unsigned{votes[lane]} << lane;
  return bits;
}

inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) != 0; }

inline unsigned __reduce_max_sync(unsigned, unsigned value) {
  const emulator::Gathered values(value);
  for (unsigned lane = 0; lane < 32; ++lane) value = values[lane] > value ? values[lane] : value;
  return value;
}

inline unsigned __reduce_add_sync(unsigned, unsigned value) {
  const emulator::Gathered values(value);
  unsigned sum = 0;
  for (unsigned lane = 0; lane < 32; ++lane) sum += values[lane];
  return sum;
}

// Fibers take turns, so any sum is atomic.
inline unsigned atomicAdd(unsigned* sum, unsigned value) { return (*sum += value) - value; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned out = 0;
  for (int i = 0; i < 4; ++i) out |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xFF) << 8 * i;
  return out;
}

template <class T>
T __ldcg(const T* global) {
  return *global;
}

inline float __saturatef(float x) { return std::fmin(std::fmax(x, 0.0f), 1.0f); }
inline unsigned __float2uint_rn(float x) { return std::llrint(std::fmin(std::fmax(x, 0.0), 0xFFFFFFFF)); }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return static_cast<unsigned __int128>(a) * b >> 64; }

// The host headers lack these. Every product and sum that the kernels ask for is exact in fp32.
template <class Pair>
Pair __hfma2(Pair a, Pair b, Pair c) {
  return {std::fma(float(a.x), float(b.x), float(c.x)), std::fma(float(a.y), float(b.y), float(c.y))};
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline unsigned long long __float2ull_rn(float a) { return std::llrint(a); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fdividef(float a, float b) { return a / b; }
#define __log2f log2f  // glibc has the name for itself
inline float __frcp_rn(float a) { return 1 / a; }
inline float rsqrtf(float a) { return 1 / std::sqrt(a); }

inline float __fsub_ru(volatile float a, float b) {
  std::fesetround(FE_UPWARD);
  const volatile float difference = a - b;
  std::fesetround(FE_TONEAREST);
  return difference;
}

template <class T>
T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
T max(T a, T b) {
  return a < b ? b : a;
}

inline float max(float a, float b) { return std::fmax(a, b); }
