// The emulated back end: CPU tensors run the kernels, on a small pretend GPU.
#include "binding/backend.h"

#include "core/early_start.h"

bool decodeops::should_start_early(void*) { return true; }

namespace decodeops::backend {

bool has_python_kernels() { return false; }

bool runs_kernels(binding::Device) { return true; }

void* blas_handle() {
  static int handle;
  return &handle;
}

Context enter(binding::Device) {
  Context context;
  context.device.multiprocessors = 12;
  context.device.max_shared_bytes = 227 * 1024;
  for (int size = 1; size <= kMaxClusterSize; ++size) context.device.clusters[size] = 12 / size;
  return context;
}

}  // namespace decodeops::backend
