// Has the driver encode a tensor map. The tests' emulator replaces this file.
#include <cuda.h>
#include <cuda_runtime.h>

#include "core/cuda_error.h"
#include "core/tensor_map.h"

namespace decodeops {
namespace {

// The library does not link to the driver, so that it loads on machines without one.
decltype(&cuTensorMapEncodeTiled) find_encoder() {
  void* encoder = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encoder, 12000, cudaEnableDefault),
             "the driver cannot encode tensor maps");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(encoder);
}

}  // namespace

TensorMap tensor_map(const TiledMatrices& source, const DeviceFacts& device) {
  TensorMap map = {{}, source};
  if (!device.has_tma) return map;
  static const auto encode = find_encoder();
  const int partners = 1 + source.has_partners, run_rows = source.is_in_runs() ? 8 : source.rows,
            box_runs = source.is_in_runs() ? map.box_rows / 16 : 1;
  const cuuint64_t sizes[] = {cuuint64_t(source.row_bytes), cuuint64_t(run_rows), cuuint64_t(partners),
                              cuuint64_t(source.rows / run_rows), cuuint64_t(source.matrices)};
  const cuuint64_t strides[] = {cuuint64_t(source.row_stride), cuuint64_t(source.partner_offset),
                                cuuint64_t(source.is_in_runs() ? 8 * source.row_stride : 0),
                                cuuint64_t(source.matrix_stride)};
  const cuuint32_t box[] = {cuuint32_t(source.tile_row_bytes), cuuint32_t(map.box_rows / partners / box_runs),
                            cuuint32_t(partners), cuuint32_t(box_runs), 1};
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  const auto encode_map = [&] {
    return encode(reinterpret_cast<CUtensorMap*>(map.descriptor), CU_TENSOR_MAP_DATA_TYPE_UINT8, 5,
                  const_cast<void*>(source.data), sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                  source.tile_row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = encode_map();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {  // A new thread has none until the runtime needs one
    check_cuda(cudaSetDevice(device.index), "cannot bind the device to this thread");
    status = encode_map();
  }
  if (status != CUDA_SUCCESS) fail("the driver refused a tensor map, with error ", int{status});
  return map;
}

}  // namespace decodeops
