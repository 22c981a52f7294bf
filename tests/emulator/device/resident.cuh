// Host model of csrc/device/resident.cuh.
#pragma once

#include "device/ptx.cuh"

namespace decodeops {

template <class Condition>
void wait_until(Condition holds) {
  emulator::wait_until(holds);
  __syncwarp();
}

inline bool has_ended(Barrier& barrier, int parity) {
  if (barrier.phase == parity && barrier.missing == 0)
    barrier.bytes -= emulator::land_tiles(&barrier), barrier.end_phase_if_due();
  return barrier.phase != parity;
}

inline void arrive_times(Barrier& barrier, int count) {
  while (count--) barrier.arrive();
}

inline bool is_elected() { return emulator::lane() == 0; }

inline uint4 load_relaxed(const uint4* global) { return *global; }
inline void store_relaxed(uint4* global, uint4 x) { *global = x; }
inline void fence_grid() {}

inline void bulk_load(SharedAddress to, const void* from, int bytes, Barrier& landed) {
  if ((to | reinterpret_cast<uintptr_t>(from) | bytes) % 16) __builtin_trap();
  char* target = dynamic_shared() + to;
  std::memset(target, 0xFF, bytes);
  emulator::queue_tile(emulator::block_in_cluster(), &landed,
                       [=] { return std::memcpy(target, from, bytes), bytes; });
}

}  // namespace decodeops
