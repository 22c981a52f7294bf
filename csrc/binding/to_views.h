// Turns checked tensors into the views that kernels take; None gives a null view. A function that takes
// a mutable tensor replaces it with a copy if kernels cannot read it as it is.
#pragma once

#include "binding/tensor.h"
#include "core/views.h"

namespace decodeops::binding {

constexpr int kVectorBytes = 16;  // The widest load

// Bytes stand for packed FP4, the one thing that kernels are given as uint8 and must tell apart.
DType dtype_of(const Tensor& tensor);

// Makes the innermost dimension dense, and the rows start at multiples of `bytes`. Says if it had to copy.
bool align_rows(Tensor& tensor, int bytes);

// Gives one stride that steps through the rows, across all the dimensions but the last.
int64_t flatten_rows(Tensor& tensor);

// For kernels that take a tensor as one run of vectors: contiguous, from a 16-byte boundary on.
bool is_dense(const Tensor& tensor);
void make_dense(Tensor& tensor);

// The stride of a dimension counted from the end, or 0 to broadcast over one that the tensor lacks.
inline int64_t broadcast_stride(const Tensor& tensor, int dim) {
  return tensor.rank() < -dim ? 0 : tensor.stride(dim);
}

Indices indices(Tensor& tensor);
IndexRows index_rows(Tensor& tensor);

// For a vector, or a single element of any rank, which is then repeated.
Floats floats(const Tensor& tensor);

// For a vector that is read by octets.
Floats aligned_floats(Tensor& tensor);

// For a tensor of any rank but 0, as rows that start at multiples of `bytes`.
Rows<1> flat_rows(Tensor& tensor, int bytes);

// These three take the strides of the tensor's first dimensions.
template <int kOuter>
Rows<kOuter> rows(const Tensor& tensor) {
  Rows<kOuter> view;
  if (!tensor) return view;
  view.data = tensor.data();
  view.dtype = dtype_of(tensor);
  for (int dim = 0; dim < kOuter; ++dim) view.stride[dim] = tensor.stride(dim);
  return view;
}

template <int kOuter>
Rows<kOuter> aligned_rows(Tensor& tensor, int bytes) {
  align_rows(tensor, bytes);
  return rows<kOuter>(tensor);
}

template <class T, int kRank>
Strided<T, kRank> strided(const Tensor& tensor) {
  Strided<T, kRank> view;
  if (!tensor) return view;
  view.data = static_cast<T*>(tensor.data());
  for (int dim = 0; dim < kRank; ++dim) view.stride[dim] = tensor.stride(dim);
  return view;
}

}  // namespace decodeops::binding
