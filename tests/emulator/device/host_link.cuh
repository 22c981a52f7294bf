// Host model of csrc/device/host_link.cuh.
#pragma once

#include <cstring>
#include <stdexcept>

namespace decodeops::host_link {

inline void* pinned_address(void* host) { return host; }

inline bool is_capturing(void*) { return false; }

inline void queue_copies(void** dst, void** src, size_t* bytes, size_t count, void*) {
  if (count == 0) throw std::runtime_error("emulator: an empty batch of copies");
  while (count-- > 0) std::memmove(dst[count], src[count], bytes[count]);
}

}  // namespace decodeops::host_link
