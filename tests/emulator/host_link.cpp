// Host model of csrc/core/host_link.cu.
#include "core/host_link.h"

#include <cstring>
#include <stdexcept>

namespace decodeops::host_link {

void* pinned_address(void* host) { return host; }

bool is_capturing(void*) { return false; }

void queue_copies(void** dst, void** src, size_t* bytes, size_t count, void*) {
  if (count == 0) throw std::runtime_error("emulator: an empty batch of copies");
  while (count-- > 0) std::memmove(dst[count], src[count], bytes[count]);
}

}  // namespace decodeops::host_link
