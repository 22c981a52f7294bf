// Host model of csrc/device/peer_memory.cuh. A peer is another thread or process of the host.
#pragma once

#include <chrono>
#include <cstdint>
#include <thread>

namespace decodeops {

inline void release_to_peers(uint64_t* word, uint64_t value) {
  __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

inline uint64_t acquire_from_peers(const uint64_t* word) {
  std::this_thread::yield();  // The peer may need this core
  return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

inline int64_t nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace decodeops
