// Launches a kernel whose blocks wait for each other. The tests' emulator replaces this file.
#pragma once

#include "device/launch.cuh"

namespace decodeops {

// A cooperative launch starts only once all of its blocks can run. Returns false if they never could, as when
// the process has only a part of the GPU.
template <auto kKernel, class Params>
bool launch_resident(const Gpu& gpu, const LaunchShape& shape, const Params& params) {
  check_launch(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    gpu.device.max_shared_bytes));
  cudaLaunchAttribute attribute = {};
  const cudaLaunchConfig_t config = {shape.grid,
                                     dim3(shape.threads),
                                     static_cast<size_t>(shape.shared_bytes),
                                     static_cast<cudaStream_t>(gpu.stream),
                                     &attribute,
                                     1};
  // Under capture the launch would not be refused. This count heeds the stream's green context.
  int resident = 0;
  attribute.id = cudaLaunchAttributeClusterDimension, attribute.val.clusterDim = {1, 1, 1};
  check_launch(cudaOccupancyMaxActiveClusters(&resident, kKernel, &config));
  if (resident < static_cast<int>(shape.grid.x * shape.grid.y)) return false;

  attribute.id = cudaLaunchAttributeCooperative, attribute.val.cooperative = true;
  const cudaError_t status = cudaLaunchKernelEx(&config, kKernel, params);
  if (status == cudaErrorCooperativeLaunchTooLarge) return cudaGetLastError(), false;
  check_launch(status);
  return true;
}

}  // namespace decodeops
