// Where the blocks of a kernel with one to a multiprocessor end up.
#pragma once

#include <algorithm>

#include "device/launch_shape.cuh"
#include "gemv/call.cuh"

namespace decodeops::gemv {

// Where there is a multiprocessor for each block, asks for so much shared memory that no two can meet.
inline LaunchShape kept_alone(LaunchShape shape, const DeviceFacts& device) {
  if (shape.blocks() <= device.multiprocessors)
    shape.shared_bytes = std::max(shape.shared_bytes, device.solitary_shared_bytes());
  return shape;
}

// A kernel that starts early takes whatever places are free. Unless the one before leaves a place beside each
// of as many blocks, ours would pair up on half of the GPU, and so would those of every product after it.
inline LaunchShape kept_apart(const LaunchShape& shape, const DeviceFacts& device) {
  const bool has_places = last_launch.threads == shape.threads && last_launch.blocks() == shape.blocks() &&
                          fit_together(last_launch.shared_bytes, shape.shared_bytes, device);
  return has_places ? shape : kept_alone(shape, device);
}

}  // namespace decodeops::gemv
