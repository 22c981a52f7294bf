// The real back end: CUDA tensors run kernels on torch's current stream.
#include "binding/backend.h"

#include <dlfcn.h>

namespace decodeops::backend {
namespace {

// Only CUDA builds of torch have this function, and the library must load in the others too.
void* current_stream(int32_t index) {
  using GetStream = AOTITorchError (*)(int32_t, void**);
  static const auto get_stream =
      reinterpret_cast<GetStream>(dlsym(RTLD_DEFAULT, "aoti_torch_get_current_cuda_stream"));
  if (!get_stream) fail("decodeops: this build of torch has no CUDA streams");
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(get_stream(index, &stream));
  return stream;
}

}  // namespace

bool defines_reference() { return true; }

bool runs_kernels(binding::Device device) { return device.is_cuda(); }

Context enter(binding::Device device) {
  Context context;
  context.guard.emplace(device.index);
  context.device = device_facts(device.index);
  context.stream = current_stream(device.index);
  return context;
}

}  // namespace decodeops::backend

// Read through ctypes by decodeops._library.build_info.
extern "C" [[gnu::visibility("default")]] const char* decodeops_build_info() {
  return "cuda=" DECODEOPS_CUDA_VERSION "\narchitectures=" DECODEOPS_ARCHITECTURES
         "\ntorch target=" DECODEOPS_TORCH_TARGET;
}
