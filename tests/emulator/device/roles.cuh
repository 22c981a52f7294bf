// Host models of csrc/device/roles.cuh.
#pragma once

#include "device/ptx.cuh"

namespace decodeops {

inline void arrive_after_copies(Barrier& barrier) {
  commit_copies();
  wait_for_copies<0>();
  barrier.arrive();
}

template <int kFrom, int kTo>
void change_registers() {}

}  // namespace decodeops
