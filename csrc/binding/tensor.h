// A torch tensor, with its metadata read once. torch::stable::Tensor crosses the C interface for every
// question and allocates for every handle, which shows in an op of twenty arguments.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <iosfwd>
#include <memory>
#include <string_view>
#include <vector>

#include "core/error.h"

namespace decodeops::binding {

// The last few serve only to name what an op was wrongly given.
enum class Type : uint8_t {
  bf16,
  f16,
  f32,
  i32,
  i64,
  e4m3,
  e5m2,
  u8,
  i8,
  boolean,
  e2m1x2,
  f64,
  i16,
  u16,
  u32,
  u64,
  c64,
  c128,
  e4m3fnuz,
  e5m2fnuz,
  e8m0,
  other,
};

Type type_of_code(int32_t torch_code);

struct Device {
  int32_t type = 0;
  int32_t index = 0;

  bool is_cuda() const { return type == aoti_torch_device_type_cuda(); }
  bool operator!=(Device other) const { return type != other.type || index != other.index; }
};

// Sizes or strides. It borrows them, so it must not outlive a braced list that it was made from.
struct Dims : torch::headeronly::IntHeaderOnlyArrayRef {
  using torch::headeronly::IntHeaderOnlyArrayRef::HeaderOnlyArrayRef;

  Dims without_last() const { return {data(), size() - 1}; }
  std::vector<int64_t> with_last(int64_t size) const;
  int64_t product() const;
};

std::ostream& operator<<(std::ostream& stream, Type type);
std::ostream& operator<<(std::ostream& stream, Device device);
std::ostream& operator<<(std::ostream& stream, Dims dims);

// Says in errors which argument is meant.
struct Label {
  std::string_view op, argument;
  int position = -1;  // In an argument that is a list

  template <class... Pieces>
  [[noreturn]] void must_be(const Pieces&... pieces) const {
    fail(op, ": ", *this, " must be ", pieces...);
  }
};

std::ostream& operator<<(std::ostream& stream, const Label& label);  // Without the op

class Tensor {
 public:
  Tensor() = default;                           // Stands for None
  Tensor(AtenTensorHandle owned, Label label);  // Takes the handle over

  // Uninitialised and contiguous.
  static Tensor allocate(Dims shape, Type type, Device device, Label label);

  explicit operator bool() const { return handle_ != nullptr; }
  const Label& label() const { return label_; }
  Type type() const { return type_; }
  Device device() const { return device_; }
  int64_t element_bytes() const;

  int rank() const { return rank_; }
  Dims shape() const { return {sizes_, static_cast<size_t>(rank_)}; }
  Dims strides() const { return {strides_, static_cast<size_t>(rank_)}; }
  int64_t elements() const { return elements_; }

  // Negative dimensions count from the end.
  int64_t size(int dim) const { return sizes_[dim < 0 ? dim + rank_ : dim]; }
  // torch leaves any stride at all on a dimension of size 1. Here it is 0, which also broadcasts.
  int64_t stride(int dim) const { return size(dim) == 1 ? 0 : strides_[dim < 0 ? dim + rank_ : dim]; }

  // Null only for None: an empty tensor has an aligned address that must not be read.
  void* data() const { return data_; }
  // From the first element to the end of the last.
  int64_t span_bytes() const;

  // Whether the innermost dimension is dense and every row starts at a multiple of `bytes`.
  bool has_rows_aligned_to(int64_t bytes) const;
  bool is_same_view_as(const Tensor& other) const;

  // A copy with evenly spaced rows, each padded to a multiple of 16 bytes.
  Tensor aligned_copy() const;
  void copy_from(const Tensor& source) const;

  // The same memory, from the same first element on.
  Tensor view(Dims shape, Dims strides) const;

  AtenTensorHandle new_handle() const;
  AtenTensorHandle release() { return handle_.release(); }

 private:
  struct DeleteHandle {
    void operator()(AtenTensorHandle handle) const { aoti_torch_delete_tensor_object(handle); }
  };

  Tensor as_bytes() const;

  std::unique_ptr<AtenTensorOpaque, DeleteHandle> handle_;
  Label label_;
  void* data_ = nullptr;
  int64_t* sizes_ = nullptr;
  int64_t* strides_ = nullptr;
  int64_t elements_ = 0;
  int rank_ = 0;
  Device device_;
  Type type_ = Type::other;
};

}  // namespace decodeops::binding
