// The real back end: CUDA tensors run kernels on torch's current stream.
#include "binding/backend.h"

#include <dlfcn.h>

namespace decodeops::backend {
namespace {

// Only CUDA builds of torch have these functions, and the library must load in the others too.
template <class... Arguments>
auto cuda_function(const char* name) {
  void* const address = dlsym(RTLD_DEFAULT, name);
  if (!address) fail("decodeops: this build of torch has no ", name);
  return reinterpret_cast<AOTITorchError (*)(Arguments...)>(address);
}

void* current_stream(int32_t index) {
  static const auto get_stream = cuda_function<int32_t, void**>("aoti_torch_get_current_cuda_stream");
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(get_stream(index, &stream));
  return stream;
}

}  // namespace

bool has_python_kernels() { return true; }

bool runs_kernels(binding::Device device) { return device.is_cuda(); }

Context enter(binding::Device device) {
  Context context;
  context.guard.emplace(device.index);
  context.device = device_facts(device.index);
  context.stream = current_stream(device.index);
  return context;
}

void* blas_handle() {
  static const auto get_handle = cuda_function<void**>("torch_get_current_cuda_blas_handle");
  void* handle = nullptr;
  return get_handle(&handle) == TORCH_SUCCESS ? handle : nullptr;
}

}  // namespace decodeops::backend

// Read through ctypes by decodeops._library.build_info.
extern "C" [[gnu::visibility("default")]] const char* decodeops_build_info() {
  return "cuda=" DECODEOPS_CUDA_VERSION "\narchitectures=" DECODEOPS_ARCHITECTURES
         "\ntorch target=" DECODEOPS_TORCH_TARGET;
}
