// Where kernels run. The emulator in the tests replaces backend.cpp, and shares the rest of the binding.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include <optional>

#include "binding/tensor.h"
#include "core/gpu.h"

namespace decodeops::backend {

// Whether this library defines the schemas of decodeops_reference. Only one in a process may.
bool defines_reference();

// Whether tensors on this device go to the kernels, rather than to the reference.
bool runs_kernels(binding::Device device);

// Keeps a device current for as long as it lives.
struct Context {
  std::optional<torch::stable::accelerator::DeviceGuard> guard;
  DeviceFacts device;
  void* stream = nullptr;
};

Context enter(binding::Device device);

}  // namespace decodeops::backend
