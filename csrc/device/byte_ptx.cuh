// Superseded by ptx.cuh.
#pragma once

#include "device/ptx.cuh"

namespace decodeops {

__device__ inline void copy_word_async(SharedAddress to, const void* from, bool is_live) {
  copy_async<4>(to, from, is_live);
}

}  // namespace decodeops
