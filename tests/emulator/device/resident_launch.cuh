// Host model of csrc/device/resident_launch.cuh. The grid runs as one cluster, along y.
#pragma once

#include "device/launch.cuh"

namespace decodeops {

template <auto kKernel, class Params>
bool launch_resident(const Gpu& gpu, LaunchShape shape, const Params& params) {
  shape.cluster_size = shape.grid.y;
  launch<kKernel>(gpu, shape, params);
  return true;
}

}  // namespace decodeops
