// Host models of csrc/device/cluster_inbox.cuh.
#pragma once

#include "device/ptx.cuh"

namespace decodeops {

inline void expect_from_cluster(Barrier& landed, int values) { landed.init(values); }

inline void send_to_block(SharedAddress address, int block, float4 x, Barrier& landed) {
  store_to_block(address, block, x);
  reinterpret_cast<Barrier*>(emulator::shared_memory_of(block) + shared_address(&landed))->arrive();
}

}  // namespace decodeops
