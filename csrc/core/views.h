// Typed pointers for the tensors whose element type a kernel learns at run time.
#pragma once

#include <cstdint>

namespace decodeops {

enum class DType : uint8_t { f32, f16, bf16, e4m3, e5m2, e2m1x2, i8 };

constexpr int bytes_of(DType dtype) {
  return dtype == DType::f32 ? 4 : dtype == DType::f16 || dtype == DType::bf16 ? 2 : 1;
}

constexpr bool is_fp8(DType dtype) { return dtype == DType::e4m3 || dtype == DType::e5m2; }

// A vector of int32 or int64 with unit stride. Null stands for an absent tensor, here and below.
struct Indices {
  const void* data = nullptr;
  bool is_64_bit = false;
};

// A matrix of them with dense rows.
struct IndexRows {
  Indices indices;
  int64_t stride = 0;
};

// A vector of fp32, fp16 or bf16. A stride of 0 repeats one value.
struct Floats {
  const void* data = nullptr;
  int64_t stride = 0;
  DType dtype = DType::f32;
};

// A tensor with `kOuter` strided dimensions before a dense innermost one. Strides count elements.
template <int kOuter>
struct Rows {
  void* data = nullptr;
  int64_t stride[kOuter] = {};
  DType dtype = DType::f32;
};

// A tensor of known element type, with a stride for every dimension.
template <class T, int kRank>
struct Strided {
  T* data = nullptr;
  int64_t stride[kRank] = {};
};

// The same rows with strides that count bytes, which saves a short kernel a few instructions.
template <int kOuter>
Strided<char, kOuter> in_bytes(const Rows<kOuter>& rows) {
  Strided<char, kOuter> bytes = {static_cast<char*>(rows.data)};
  for (int i = 0; i < kOuter; ++i) bytes.stride[i] = rows.stride[i] * bytes_of(rows.dtype);
  return bytes;
}

}  // namespace decodeops
