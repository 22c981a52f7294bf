// What a launcher needs from its caller: the device's limits, a stream and scratch memory.
#pragma once

#include <cstddef>
#include <functional>

namespace decodeops {

constexpr int kMaxClusterSize = 8;

struct DeviceFacts {
  int index = 0;
  int multiprocessors = 0;
  int max_shared_bytes = 0;  // For one block
  // Whether the code that runs on this device was built for Hopper or later. An sm_80 build that the
  // driver recompiles for Hopper has no `griddepcontrol.wait`, so the device's own version cannot tell.
  bool dependent_launch = false;
  bool has_tma = false, has_wgmma = false;  // Only code built for Hopper itself uses them
  // For each size, how many clusters run at once with a multiprocessor to each block; 0 where there are none.
  int clusters[kMaxClusterSize + 1] = {};

  // Memory serves every multiprocessor at the same rate, so two streaming blocks on one would finish late.
  // Blocks that ask for this much shared memory cannot meet.
  int solitary_shared_bytes() const { return max_shared_bytes / 2 + 1024; }
};

// Looked up once per device, which must be the current one. Throws if the library has no code for it.
const DeviceFacts& device_facts(int index);

struct Gpu {
  DeviceFacts device;
  void* stream = nullptr;
  // Uninitialised, 16-byte aligned device memory that lasts for the op's kernels. Call it once at most.
  std::function<void*(size_t bytes)> scratch;
};

}  // namespace decodeops
