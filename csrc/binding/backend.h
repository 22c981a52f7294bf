// Where kernels run. The emulator in the tests replaces backend.cpp, and shares the rest of the binding.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include <optional>

#include "binding/tensor.h"
#include "core/gpu.h"

namespace decodeops::backend {

// Whether the Python package supplies some of the ops' kernels, as registry.h explains. Only one library in a
// process may say so.
bool has_python_kernels();

// Whether tensors on this device go to the kernels, rather than to the reference.
bool runs_kernels(binding::Device device);

// Keeps a device current for as long as it lives.
struct Context {
  std::optional<torch::stable::accelerator::DeviceGuard> guard;
  DeviceFacts device;
  void* stream = nullptr;
};

Context enter(binding::Device device);

// torch's cublasHandle_t for this thread and the current device, or null if torch could not make it.
void* blas_handle();

}  // namespace decodeops::backend
