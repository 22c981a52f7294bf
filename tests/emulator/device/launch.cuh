// Host model of csrc/device/launch.cuh. It refuses the shapes that a GPU would.
#pragma once

#include <stdexcept>
#include <string>

#include "block.h"
#include "core/gpu.h"
#include "device/launch_shape.cuh"

namespace decodeops {

template <auto kKernel, class Params>
void launch(const Gpu& gpu, const LaunchShape& shape, const Params& params) {
  const dim3 grid = shape.grid;
  if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535 ||
      shape.threads <= 0 || shape.threads > 1024 || shape.threads % 32 || grid.y % shape.cluster_size ||
      shape.shared_bytes > gpu.device.max_shared_bytes) {
    throw std::runtime_error("emulator: invalid launch shape");
  }
  emulator::run_grid(grid, shape.cluster_size, shape.threads, shape.shared_bytes, [&] { kKernel(params); });
}

}  // namespace decodeops
