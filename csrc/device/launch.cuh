// Kernel launches. The tests' emulator replaces this file.
#pragma once

#include <cuda_runtime.h>

#include <atomic>

#include "core/cuda_error.h"
#include "core/early_start.h"
#include "core/gpu.h"
#include "device/launch_shape.cuh"

namespace decodeops {

inline void check_launch(cudaError_t status) { check_cuda(status, "kernel launch failed"); }

// The kernel may start early, so it must call wait_for_prior_kernels() before it touches memory.
template <auto kKernel, class Params>
void launch(const Gpu& gpu, const LaunchShape& shape, const Params& params) {
  const bool is_large = shape.shared_bytes > 1024;
  static std::atomic<uint64_t> configured_devices = 0;
  const uint64_t device_bit = gpu.device.index < 64 ? uint64_t{1} << gpu.device.index : 0;
  if (!(configured_devices & device_bit)) {
    check_launch(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      gpu.device.max_shared_bytes));
    // A multiprocessor must drain to change its split of L1 and shared memory, so our large kernels agree on
    // one and can start beside each other. The small ones need L1 for their loads in flight.
    if (is_large) {
      check_launch(cudaFuncSetAttribute(kKernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                        cudaSharedmemCarveoutMaxShared));
    }
    configured_devices |= device_bit;
  }

  const bool starts_early = is_large || should_start_early(gpu.stream);
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = starts_early;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {1, static_cast<unsigned>(shape.cluster_size), 1};

  cudaLaunchConfig_t config = {};
  config.gridDim = shape.grid;
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = static_cast<cudaStream_t>(gpu.stream);
  config.attrs = attributes;
  config.numAttrs = shape.cluster_size > 1 ? 2 : gpu.device.dependent_launch ? 1 : 0;
  check_launch(cudaLaunchKernelEx(&config, kKernel, params));
  if (!starts_early) note_ordinary_launch(gpu.stream);
}

}  // namespace decodeops
