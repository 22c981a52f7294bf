// Host models of csrc/device/ptx.cuh, after the fragment layouts in the PTX manual.
#pragma once

#include <type_traits>

#include "builtins.h"

namespace decodeops {

constexpr bool kIsHopper = false, kConvertsFp8 = false;

using emulator::arrive_at_cluster;
using emulator::arrive_at_group;
using emulator::commit_copies;
using emulator::sync_cluster;
using emulator::wait_for_cluster;

inline char* dynamic_shared() { return emulator::shared_memory(); }

using SharedAddress = uint32_t;

inline SharedAddress shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - dynamic_shared();
}

inline void* shared_pointer(SharedAddress address) { return dynamic_shared() + address; }

template <class T = uint4>
T load_shared(SharedAddress address) {
  return *reinterpret_cast<T*>(dynamic_shared() + address);
}

template <class T>
void store_shared(SharedAddress address, T value) {
  *reinterpret_cast<T*>(dynamic_shared() + address) = value;
}

template <class T>
T pinned(T value) {
  return value;
}

inline void meet_cluster() { sync_cluster(); }

inline void store_to_block(SharedAddress address, int block, float4 x) {
  *reinterpret_cast<float4*>(emulator::shared_memory_of(block) + address) = x;
}

inline uint64_t load_word_from_block(SharedAddress address, int block) {
  return *reinterpret_cast<uint64_t*>(emulator::shared_memory_of(block) + address);
}

template <int kFrom, int kTo>
void change_registers() {}

template <class Params>
void warm_parameters(const Params&) {}

inline void wait_for_prior_kernels() {}
inline void let_next_kernel_start() {}
inline void prefetch_line(const void*) {}

inline float4 load_evict_first(const float* aligned) { return *reinterpret_cast<const float4*>(aligned); }

inline void store_evict_first(float* aligned, float4 x) { *reinterpret_cast<float4*>(aligned) = x; }

inline void copy_some_async(SharedAddress to, const void* from, int live_bytes) {
  emulator::start_copy(dynamic_shared() + to, from, 16, live_bytes);
}

template <int kBytes>
void copy_async(SharedAddress to, const void* from, bool is_live = true) {
  emulator::start_copy(dynamic_shared() + to, from, kBytes, is_live ? kBytes : 0);
}

inline void stream_async(SharedAddress to, const void* from, bool is_live) {
  copy_async<16>(to, from, is_live);
}

inline uint64_t eviction_policy(bool) { return 0; }

inline void copy_async_under(uint64_t, SharedAddress to, const void* from, bool is_live) {
  copy_async<16>(to, from, is_live);
}

template <int kPending>
void wait_for_copies() {
  emulator::finish_copies(kPending);
}

inline void sync_warps() { __syncthreads(); }
using emulator::sync_group;
inline void wait_at_group(int id, int threads) { sync_group(id, threads); }

// A TMA copy lands as late as it can: when a thread waits for it, and nothing else is missing.
struct alignas(8) Barrier {
  int16_t arrivals, missing;
  int bytes : 30;
  unsigned phase : 1;

  void init(int count) { arrivals = missing = count, bytes = phase = 0; }
  void init_unfenced(int count) { init(count); }

  void arrive() {
    if (--missing < 0) __builtin_trap();
    end_phase_if_due();
  }

  bool has_ended(int parity) const { return phase != parity; }

  void wait(int parity) {
    emulator::wait_until([=] {
      if (phase == parity && missing == 0) bytes -= emulator::land_tiles(this), end_phase_if_due();
      return phase != parity;
    });
  }

  void end_phase_if_due() {
    if (missing == 0 && bytes == 0) missing = arrivals, phase ^= 1;
  }
};

inline void fence_barrier_init() {}

template <class Word>
void send_to_block(SharedAddress address, int block, Word word, Barrier& landed) {
  char* memory = emulator::shared_memory_of(block);
  *reinterpret_cast<Word*>(memory + address) = word;
  auto& barrier = *reinterpret_cast<Barrier*>(memory + shared_address(&landed));
  barrier.bytes -= sizeof(word);
  barrier.end_phase_if_due();
}

inline SharedAddress in_block(SharedAddress address, int block) { return address | block << 24; }

inline void arrive_as_warp(Barrier& barrier, SharedAddress other, bool at_both) {
  __syncwarp();
  if (emulator::lane() != 0) return;
  barrier.arrive();
  if (at_both)
    reinterpret_cast<Barrier*>(emulator::shared_memory_of(other >> 24) + other % (1 << 24))->arrive();
}

inline void arrive_after_copies(Barrier& barrier) {
  commit_copies();
  wait_for_copies<0>();
  barrier.arrive();
}

// The second exchange keeps a lane from overwriting rows that another has yet to read.
inline void load_matrices(uint32_t (&out)[4], SharedAddress row) {
  const emulator::Gathered rows(reinterpret_cast<const uint4*>(dynamic_shared() + row));
  const int lane = emulator::lane();
  for (int i = 0; i < 4; ++i) out[i] = (&rows[8 * i + lane / 4]->x)[lane % 4];
  __syncwarp();
}

inline uint32_t transpose_matrix(uint32_t pair) {
  const emulator::Gathered pairs(pair);
  const int row = emulator::lane() % 4 * 2, column = emulator::lane() / 4;
  const auto element = [&](int r) { return pairs[4 * r + column / 2] >> column % 2 * 16 & 0xFFFF; };
  return element(row) | element(row + 1) << 16;
}

inline void load_matrices_transposed(uint32_t (&out)[4], SharedAddress row) {
  load_matrices(out, row);
  for (uint32_t& matrix : out) matrix = transpose_matrix(matrix);
}

inline void load_two_matrices(uint32_t (&out)[2], SharedAddress row, bool transposes) {
  uint32_t four[4];
  transposes ? load_matrices_transposed(four, row) : load_matrices(four, row);
  out[0] = four[0], out[1] = four[1];
}

inline void store_two_matrices(SharedAddress row, const uint32_t (&pairs)[2], bool transposes) {
  const int lane = emulator::lane();
  for (int i = 0; i < 2; ++i) {
    const SharedAddress own_row = emulator::Gathered(row)[8 * i + lane / 4];
    store_shared(own_row + lane % 4 * 4, transposes ? transpose_matrix(pairs[i]) : pairs[i]);
  }
}

template <class T>
void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  struct Fragments {
    uint32_t a[4], b[2];
  };
  const auto widen = [](uint32_t pair, int k) {
    const uint32_t bits = pair >> k % 2 * 16 & 0xFFFF;
    if constexpr (std::is_same_v<T, half>) return __half2float(__half_raw{static_cast<uint16_t>(bits)});
    return __bfloat162float(__nv_bfloat16_raw{static_cast<uint16_t>(bits)});
  };
  const emulator::Gathered lanes(Fragments{{a[0], a[1], a[2], a[3]}, {b0, b1}});
  const int quad = emulator::lane() / 4, column = emulator::lane() % 4 * 2;
  double sums[4] = {c[0], c[1], c[2], c[3]};
  for (int k = 0; k < 16; ++k) {
    const uint32_t* rows = lanes[4 * quad + k % 8 / 2].a + k / 8 * 2;
    const double left[] = {widen(rows[0], k), widen(rows[1], k)};
    for (int j = 0; j < 2; ++j) {
      const double right = widen(lanes[4 * (column + j) + k % 8 / 2].b[k / 8], k);
      sums[j] += left[0] * right, sums[2 + j] += left[1] * right;
    }
  }
  for (int i = 0; i < 4; ++i) c[i] = static_cast<float>(sums[i]);
}

template <class T>
void mma(int (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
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

template <int kTable>
uint32_t logic3(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t out = 0;
  for (int i = 0; i < 8; ++i) {
    if (kTable >> i & 1) out |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  }
  return out;
}

inline float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
inline float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }
inline float fast_log2(float x) { return std::log2(x); }

uint2 convert_e4m3(uint32_t word);  // Never called, since the emulator's GPU does not convert FP8

}  // namespace decodeops

#include "device/tma.cuh"
#include "device/wgmma.cuh"
