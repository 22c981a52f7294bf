#include "binding/tensor.h"

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_aten.h>

#include <algorithm>
#include <iterator>
#include <ostream>
#include <vector>

namespace decodeops::binding {
namespace {

namespace ivalue = torch::stable::detail;

constexpr int64_t kCopyAlignment = 16;
constexpr uintptr_t kAddressOfEmpty = 256;  // In the page that is never mapped

struct TypeFacts {
  int32_t (*torch_code)();
  const char* name;
  int bytes;
};

// In the order of Type.
constexpr TypeFacts kTypes[] = {
    {aoti_torch_dtype_bfloat16, "bfloat16", 2},
    {aoti_torch_dtype_float16, "float16", 2},
    {aoti_torch_dtype_float32, "float32", 4},
    {aoti_torch_dtype_int32, "int32", 4},
    {aoti_torch_dtype_int64, "int64", 8},
    {aoti_torch_dtype_float8_e4m3fn, "float8_e4m3fn", 1},
    {aoti_torch_dtype_float8_e5m2, "float8_e5m2", 1},
    {aoti_torch_dtype_uint8, "uint8", 1},
    {aoti_torch_dtype_int8, "int8", 1},
    {aoti_torch_dtype_bool, "bool", 1},
    {torch_dtype_float4_e2m1fn_x2, "float4_e2m1fn_x2", 1},
    {aoti_torch_dtype_float64, "float64", 8},
    {aoti_torch_dtype_int16, "int16", 2},
    {aoti_torch_dtype_uint16, "uint16", 2},
    {aoti_torch_dtype_uint32, "uint32", 4},
    {aoti_torch_dtype_uint64, "uint64", 8},
    {aoti_torch_dtype_complex64, "complex64", 8},
    {aoti_torch_dtype_complex128, "complex128", 16},
    {aoti_torch_dtype_float8_e4m3fnuz, "float8_e4m3fnuz", 1},
    {aoti_torch_dtype_float8_e5m2fnuz, "float8_e5m2fnuz", 1},
    {torch_dtype_float8_e8m0fnu, "float8_e8m0fnu", 1},
};
static_assert(std::size(kTypes) == static_cast<size_t>(Type::other));

const TypeFacts& facts_of(Type type) { return kTypes[static_cast<size_t>(type)]; }

}  // namespace

Type type_of_code(int32_t torch_code) {
  const auto matches = [=](const TypeFacts& facts) { return facts.torch_code() == torch_code; };
  return static_cast<Type>(std::find_if(std::begin(kTypes), std::end(kTypes), matches) - kTypes);
}

std::vector<int64_t> Dims::with_last(int64_t size) const {
  std::vector<int64_t> dims = vec();
  dims.back() = size;
  return dims;
}

int64_t Dims::product() const {
  int64_t result = 1;
  for (const int64_t size : *this) result *= size;
  return result;
}

std::ostream& operator<<(std::ostream& stream, Type type) {
  return stream << (type == Type::other ? "another dtype" : facts_of(type).name);
}

std::ostream& operator<<(std::ostream& stream, Device device) {
  if (device.is_cuda()) return stream << "cuda:" << device.index;
  return stream << (device.type == aoti_torch_device_type_cpu() ? "cpu" : "another device");
}

std::ostream& operator<<(std::ostream& stream, Dims dims) {
  stream << "[";
  for (size_t i = 0; i < dims.size(); ++i) stream << (i ? ", " : "") << dims[i];
  return stream << "]";
}

std::ostream& operator<<(std::ostream& stream, const Label& label) {
  stream << label.argument;
  return label.position < 0 ? stream : stream << "[" << label.position << "]";
}

Tensor::Tensor(AtenTensorHandle owned, Label label) : handle_(owned), label_(label) {
  int64_t rank = 0;
  int32_t torch_code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(owned, &rank));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(owned, &sizes_));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(owned, &strides_));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(owned, &torch_code));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(owned, &device_.type));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(owned, &device_.index));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(owned, &data_));
  rank_ = static_cast<int>(rank);
  type_ = type_of_code(torch_code);
  elements_ = shape().product();
  if (elements_ == 0) data_ = reinterpret_cast<void*>(kAddressOfEmpty);
}

Tensor Tensor::allocate(Dims shape, Type type, Device device, Label label) {
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t dim = shape.size(); dim > 1; --dim) {
    strides[dim - 2] = strides[dim - 1] * std::max<int64_t>(shape[dim - 1], 1);
  }
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(shape.size(), shape.data(), strides.data(), facts_of(type).torch_code(),
                               device.type, device.index, &handle) != TORCH_SUCCESS) {
    // The C interface passes on only that there was an exception. These words make Python raise torch's own.
    fail(label.op, ": ", device.is_cuda() ? "CUDA out of memory" : "not enough memory",
         ". Tried to allocate ", type, " ", shape, " for ", label.argument, " on ", device);
  }
  return {handle, label};
}

int64_t Tensor::element_bytes() const { return facts_of(type_).bytes; }

int64_t Tensor::span_bytes() const {
  int64_t last = 0;
  for (int dim = 0; dim < rank_; ++dim) last += (size(dim) - 1) * stride(dim);
  return (last + 1) * element_bytes();
}

bool Tensor::has_rows_aligned_to(int64_t bytes) const {
  if (elements_ == 0) return true;
  if (size(-1) > 1 && stride(-1) != 1) return false;
  uintptr_t offset_bits = reinterpret_cast<uintptr_t>(data_);
  for (int dim = 0; dim < rank_ - 1; ++dim) offset_bits |= stride(dim) * element_bytes();
  return offset_bits % bytes == 0;
}

bool Tensor::is_same_view_as(const Tensor& other) const {
  return data_ == other.data_ && shape().equals(other.shape()) && strides().equals(other.strides());
}

Tensor Tensor::aligned_copy() const {
  if (type_ == Type::e2m1x2) return as_bytes().aligned_copy();  // torch cannot copy strided FP4
  const int64_t unit = kCopyAlignment / element_bytes();
  const Tensor padded =
      allocate(shape().with_last((size(-1) + unit - 1) / unit * unit), type_, device_, label_);
  // A kernel's copy of part of a vector touches all of it.
  if (padded.size(-1) != size(-1)) TORCH_ERROR_CODE_CHECK(aoti_torch_zero_(padded.handle_.get()));

  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_aten_narrow(padded.handle_.get(), rank_ - 1, 0, size(-1), &handle));
  Tensor copy(handle, label_);
  copy.copy_from(*this);
  return copy;
}

void Tensor::copy_from(const Tensor& source) const {
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(handle_.get(), source.handle_.get(), /*non_blocking=*/0));
}

Tensor Tensor::view(Dims shape, Dims strides) const {
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(
      aoti_torch__reinterpret_tensor(handle_.get(), shape.size(), shape.data(), strides.data(), 0, &handle));
  return {handle, label_};
}

AtenTensorHandle Tensor::new_handle() const {
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(handle_.get(), &handle));
  return handle;
}

Tensor Tensor::as_bytes() const {
  StableIValue stack[] = {ivalue::from(new_handle()), ivalue::from(aoti_torch_dtype_uint8())};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::view", "dtype", stack, TORCH_ABI_VERSION));
  return {ivalue::to<AtenTensorHandle>(stack[0]), label_};
}

}  // namespace decodeops::binding
