// Finds a request's states in a pool.
#pragma once

#include "device/memory.cuh"
#include "lightning/kernels.h"

namespace decodeops::lightning {

// Negative if there is none. Without a table of slots, an entry is its own.
template <class Params>
__device__ inline int slot_of(const Params& params, int entry) {
  const int slot = params.slots.data ? load_index(params.slots, entry) : entry;
  return slot < params.slot_count ? slot : -1;
}

}  // namespace decodeops::lightning
