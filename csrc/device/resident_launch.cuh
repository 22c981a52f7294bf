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
  cudaLaunchAttribute cooperative = {};
  cooperative.id = cudaLaunchAttributeCooperative;
  cooperative.val.cooperative = true;
  const cudaLaunchConfig_t config = {shape.grid,
                                     dim3(shape.threads),
                                     static_cast<size_t>(shape.shared_bytes),
                                     static_cast<cudaStream_t>(gpu.stream),
                                     &cooperative,
                                     1};
  const cudaError_t status = cudaLaunchKernelEx(&config, kKernel, params);
  if (status == cudaErrorCooperativeLaunchTooLarge) return cudaGetLastError(), false;
  check_launch(status);
  return true;
}

}  // namespace decodeops
