// Reading the family's tensors of indices.
#pragma once

#include "attention/sparse/kernels.h"
#include "device/memory.cuh"

namespace decodeops::attention::sparse {

// The entries from the given place on.
__device__ inline Indices entries_at(const IndexTensor& tensor, int request, int head, int group = 0) {
  return skip_indices(tensor.entries,
                      request * tensor.stride[0] + head * tensor.stride[1] + group * tensor.stride[2]);
}

}  // namespace decodeops::attention::sparse
