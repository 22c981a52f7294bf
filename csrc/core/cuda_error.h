// Turns the CUDA runtime's errors into exceptions.
#pragma once

#include <cuda_runtime.h>

#include "core/error.h"

namespace decodeops {

template <class... Pieces>
void check_cuda(cudaError_t status, const Pieces&... what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would report it as its own
  fail("decodeops: ", what..., ": ", cudaGetErrorString(status));
}

}  // namespace decodeops
