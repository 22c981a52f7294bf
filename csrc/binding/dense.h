// For kernels that take a tensor as one run of vectors.
#pragma once

#include "binding/to_views.h"

namespace decodeops::binding {

// Whether it is contiguous, and starts on a 16-byte boundary.
inline bool is_dense(const Tensor& tensor) {
  int64_t stride = 1;
  for (int dim = tensor.rank() - 1; dim >= 0; stride *= tensor.size(dim--)) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) != stride) return false;
  }
  return reinterpret_cast<uintptr_t>(tensor.data()) % kVectorBytes == 0;
}

// Replaces the tensor with a copy unless it is dense.
inline void make_dense(Tensor& tensor) {
  if (is_dense(tensor)) return;
  Tensor copy = Tensor::allocate(tensor.shape(), tensor.type(), tensor.device(), tensor.label());
  copy.copy_from(tensor);
  tensor = std::move(copy);
}

}  // namespace decodeops::binding
