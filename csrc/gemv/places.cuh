// Where the blocks of a kernel with one to a multiprocessor end up.
#pragma once

#include <algorithm>

#include "device/launch_shape.cuh"
#include "gemv/call.cuh"

namespace decodeops::gemv {

// A kernel that starts early takes whatever places are free. Unless the one before leaves a place beside each
// of as many blocks, ours would pair up on half of the GPU, and so would those of every product after it.
// Then this asks for enough shared memory to keep them apart.
inline LaunchShape kept_apart(LaunchShape shape, const DeviceFacts& device) {
  const bool has_places = last_launch.threads == shape.threads && last_launch.blocks() == shape.blocks() &&
                          fit_together(last_launch.shared_bytes, shape.shared_bytes, device);
  if (!has_places && shape.blocks() <= device.multiprocessors)
    shape.shared_bytes = std::max(shape.shared_bytes, device.solitary_shared_bytes());
  return shape;
}

}  // namespace decodeops::gemv
