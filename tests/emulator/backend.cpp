// The emulated back end: CPU tensors run the kernels, on a small pretend GPU.
#include "binding/backend.h"

#include "block.h"
#include "core/early_start.h"
#include "core/tensor_map.h"

bool decodeops::should_start_early(void*) { return true; }

// It refuses what the driver would.
decodeops::TensorMap decodeops::tensor_map(const TiledMatrices& source, const DeviceFacts&) {
  const int64_t strides = source.row_stride | source.matrix_stride | source.partner_offset;
  if ((reinterpret_cast<uintptr_t>(source.data) | strides) % 16 || strides >> 40 || source.row_bytes <= 0 ||
      source.rows <= 0 || source.matrices <= 0 || source.tile_rows <= 0 || source.tile_rows > 256 ||
      (source.tile_row_bytes != 64 && source.tile_row_bytes != 128)) {
    throw std::runtime_error("emulator: invalid tensor map");
  }
  return {{}, source};
}

// Called through ctypes by the tests.
extern "C" [[gnu::visibility("default")]] void emulate_hopper(bool is_hopper) {
  emulator::is_hopper = is_hopper;
}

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
  context.device.has_tma = context.device.has_wgmma = emulator::is_hopper;
  context.device.max_shared_bytes = (emulator::is_hopper ? 227 : 99) * 1024;
  for (int size = 1; size <= (emulator::is_hopper ? kMaxClusterSize : 1); ++size)
    context.device.clusters[size] = 12 / size;
  return context;
}

}  // namespace decodeops::backend
