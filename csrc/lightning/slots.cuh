// Finds a request's states in a pool.
#pragma once

#include "device/memory.cuh"
#include "lightning/kernels.h"

namespace decodeops::lightning {

// Negative if it is outside the pool.
template <class Params>
__device__ inline int checked_slot(const Params& params, int slot) {
  return slot < params.slot_count ? slot : -1;
}

// Without a table of slots, an entry is its own.
template <class Params>
__device__ inline int slot_of(const Params& params, int entry) {
  return checked_slot(params, params.slots.data ? load_index(params.slots, entry) : entry);
}

}  // namespace decodeops::lightning
