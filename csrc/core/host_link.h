// What the CUDA runtime does between the host and a GPU. The tests' emulator replaces host_link.cu.
#pragma once

#include <cstddef>

namespace decodeops::host_link {

// The address at which the current GPU reaches host memory, or null if the memory is not pinned.
void* pinned_address(void* host);

bool is_capturing(void* stream);

// Queues copies for the copy engine, which may do them in any order.
void queue_copies(void** dst, void** src, size_t* bytes, size_t count, void* stream);

}  // namespace decodeops::host_link
