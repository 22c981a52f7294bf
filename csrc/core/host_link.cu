#include "core/host_link.h"

#include <cuda_runtime.h>

#include "core/cuda_error.h"

namespace decodeops::host_link {

static void check(cudaError_t status) { check_cuda(status, "a transfer failed"); }

void* pinned_address(void* host) {
  cudaPointerAttributes attributes = {};
  check(cudaPointerGetAttributes(&attributes, host));
  return attributes.type == cudaMemoryTypeHost ? attributes.devicePointer : nullptr;
}

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status));
  return status != cudaStreamCaptureStatusNone;
}

void queue_copies(void** dst, void** src, size_t* bytes, size_t count, void* stream) {
  if (!stream) {  // CUDA takes no batch on the default stream
    for (size_t i = 0; i < count; ++i) check(cudaMemcpyAsync(dst[i], src[i], bytes[i], cudaMemcpyDefault));
    return;
  }
  cudaMemcpyAttributes attributes = {};
  attributes.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
  size_t first = 0;
#if CUDART_VERSION >= 13000
  check(cudaMemcpyBatchAsync(dst, src, bytes, count, &attributes, &first, 1,
                             static_cast<cudaStream_t>(stream)));
#else
  size_t failed = 0;
  check(cudaMemcpyBatchAsync(dst, src, bytes, count, &attributes, &first, 1, &failed,
                             static_cast<cudaStream_t>(stream)));
#endif
}

}  // namespace decodeops::host_link
