// Where the blocks of a kernel with one to a multiprocessor end up.
#pragma once

#include <algorithm>

#include "core/gpu.h"
#include "device/launch_shape.cuh"

namespace decodeops::gemv {

// Where there is a multiprocessor for each block, asks for so much shared memory that no two can meet. A
// kernel that starts early takes whatever places are free, and would otherwise pair up on half of the GPU.
inline LaunchShape kept_alone(LaunchShape shape, const DeviceFacts& device) {
  if (shape.blocks() <= device.multiprocessors)
    shape.shared_bytes = std::max(shape.shared_bytes, device.solitary_shared_bytes());
  return shape;
}

}  // namespace decodeops::gemv
