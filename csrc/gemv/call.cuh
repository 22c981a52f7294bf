// What the GEMV kernels know of a call.
#pragma once

#include "gemv/scales.cuh"

namespace decodeops::gemv {

// The caller's problem, and what the launcher derives from it.
struct Call : Problem {
  SideArrays sides;
  int chunks = 0;     // Units along K
  int row_bytes = 0;  // Of the weights
  float output_scale = 1;
  bool fuses_outputs = false;  // It is gated, or has a residual

  // An fp32 row takes three columns of the B operand: three bf16 terms add up to any fp32 value exactly.
  int terms = 1;
  int out_rows = 0;  // M again: reading `m` itself at the end would keep it in a register throughout

  // The blocks of a cluster share K, and add up their sums through each other's shared memory.
  int splits = 1, split_chunks = 0;

  int most_splits(const DeviceFacts& device) const {
    int most = chunks < kMaxClusterSize ? chunks : kMaxClusterSize;
    while (device.clusters[most] == 0) --most;
    return most;
  }
};

}  // namespace decodeops::gemv
