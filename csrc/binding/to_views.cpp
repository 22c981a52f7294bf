#include "binding/to_views.h"

#include <optional>

namespace decodeops::binding {
namespace {

std::optional<int64_t> common_row_stride(const Tensor& tensor) {
  int64_t row_stride = 0;
  int64_t rows_within = 1;
  for (int dim = tensor.rank() - 2; dim >= 0; --dim) {
    if (tensor.size(dim) == 1) continue;
    if (rows_within == 1) row_stride = tensor.stride(dim);
    if (tensor.stride(dim) != row_stride * rows_within) return std::nullopt;
    rows_within *= tensor.size(dim);
  }
  return row_stride;
}

}  // namespace

DType dtype_of(const Tensor& tensor) {
  switch (tensor.type()) {
    case Type::f32: return DType::f32;
    case Type::f16: return DType::f16;
    case Type::bf16: return DType::bf16;
    case Type::e4m3: return DType::e4m3;
    case Type::e5m2: return DType::e5m2;
    case Type::i8: return DType::i8;
    case Type::e8m0:  // Of these scales, kernels ask only the size
    case Type::u8:
    case Type::e2m1x2: return DType::e2m1x2;
    default: tensor.label().must_be("of a floating-point dtype or int8, got ", tensor.type());
  }
}

bool align_rows(Tensor& tensor, int bytes) {
  if (tensor.has_rows_aligned_to(bytes)) return false;
  tensor = tensor.aligned_copy();
  return true;
}

int64_t flatten_rows(Tensor& tensor) {
  if (const std::optional<int64_t> stride = common_row_stride(tensor)) return *stride;
  tensor = tensor.aligned_copy();
  return common_row_stride(tensor).value();
}

bool is_dense(const Tensor& tensor) {
  int64_t stride = 1;
  for (int dim = tensor.rank() - 1; dim >= 0; stride *= tensor.size(dim--)) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) != stride) return false;
  }
  return reinterpret_cast<uintptr_t>(tensor.data()) % kVectorBytes == 0;
}

void make_dense(Tensor& tensor) {
  if (is_dense(tensor)) return;
  Tensor copy = Tensor::allocate(tensor.shape(), tensor.type(), tensor.device(), tensor.label());
  copy.copy_from(tensor);
  tensor = std::move(copy);
}

Indices indices(Tensor& tensor) {
  align_rows(tensor, 1);
  return {tensor.data(), tensor.type() == Type::i64 || tensor.type() == Type::u64};
}

IndexRows index_rows(Tensor& tensor) {
  if (!tensor) return {};
  const Indices dense_rows = indices(tensor);
  return {dense_rows, tensor.stride(0)};
}

Floats floats(const Tensor& tensor) {
  if (!tensor) return {};
  return {tensor.data(), tensor.rank() == 0 ? 0 : tensor.stride(-1), dtype_of(tensor)};
}

Floats aligned_floats(Tensor& tensor) {
  align_rows(tensor, kVectorBytes);
  return floats(tensor);
}

Rows<1> flat_rows(Tensor& tensor, int bytes) {
  align_rows(tensor, bytes);
  const int64_t row_stride = flatten_rows(tensor);
  return {tensor.data(), {row_stride}, dtype_of(tensor)};
}

}  // namespace decodeops::binding
