// Loads and stores for tensors whose element type is known only at run time.
#pragma once

#include "core/views.h"
#include "device/convert.cuh"

namespace decodeops {

template <class T>
__device__ inline T& at(void* pointer) {
  return *static_cast<T*>(pointer);
}

template <class T>
__device__ inline const T& at(const void* pointer) {
  return *static_cast<const T*>(pointer);
}

// The address of the row at the given outer indices.
template <int kOuter, class... Index>
__host__ __device__ inline char* row_at(const Rows<kOuter>& rows, Index... index) {
  static_assert(sizeof...(Index) == kOuter);
  int dimension = 0;
  int64_t offset = 0;
  ((offset += index * rows.stride[dimension++]), ...);
  return static_cast<char*>(rows.data) + offset * bytes_of(rows.dtype);
}

// row_at for a dtype known when compiling, which saves a dozen instructions.
template <DType kDType, int kOuter, class... Index>
__device__ inline char* typed_row_at(Rows<kOuter> rows, Index... index) {
  rows.dtype = kDType;
  return row_at(rows, index...);
}

template <class T, int kRank, class... Index>
__host__ __device__ inline T& element_at(const Strided<T, kRank>& tensor, Index... index) {
  static_assert(sizeof...(Index) == kRank);
  int dimension = 0;
  int64_t offset = 0;
  ((offset += index * tensor.stride[dimension++]), ...);
  return tensor.data[offset];
}

// An index on its way from memory. A warp stalls at the first use of a load, not at the load, so
// keeping the two apart lets several indices travel at once.
struct PendingIndex {
  int low = 0;
  int high = 0;

  // From L2, so that a look at an index before it is final leaves no stale line in L1.
  __device__ void fetch(const Indices& source, int64_t i) {
    const int* words = static_cast<const int*>(source.data) + (i << source.is_64_bit);
    low = __ldcg(words);
    if (source.is_64_bit) high = __ldcg(words + 1);
  }

  // An index that is negative or does not fit an int reads as negative, which no caller accepts.
  __device__ int get() const { return high != 0 ? -1 : low; }
};

__device__ inline PendingIndex fetch_index(const Indices& source, int64_t i) {
  PendingIndex index;
  if (source.data) index.fetch(source, i);
  return index;
}

__device__ inline int load_index(const Indices& source, int64_t i) { return fetch_index(source, i).get(); }

__device__ inline Indices skip_indices(const Indices& source, int64_t count) {
  return {static_cast<const int*>(source.data) + (count << source.is_64_bit), source.is_64_bit};
}

__device__ inline int64_t load_wide_index(const Indices& source, int64_t i) {
  return source.is_64_bit ? static_cast<const int64_t*>(source.data)[i]
                          : static_cast<const int*>(source.data)[i];
}

__device__ inline float load_float(const void* data, int64_t i, DType dtype) {
  if (dtype == DType::f32) return static_cast<const float*>(data)[i];
  return unpack(static_cast<const uint16_t*>(data)[i], dtype).x;
}

__device__ inline float load_float(const Floats& source, int64_t i, float if_absent) {
  return source.data ? load_float(source.data, i * source.stride, source.dtype) : if_absent;
}

// A float on its way from memory. Two loads into one register would wait for each other.
struct PendingFloat {
  uint32_t wide = 0, narrow = 0;

  PendingFloat() = default;

  __device__ PendingFloat(const Floats& source, int64_t i, int64_t offset = 0) {
    if (!source.data) return;
    const int64_t index = i * source.stride + offset;
    if (source.dtype == DType::f32) wide = static_cast<const uint32_t*>(source.data)[index];
    if (source.dtype != DType::f32) narrow = static_cast<const uint16_t*>(source.data)[index];
  }

  __device__ float get(const Floats& source, float if_absent) const {
    return !source.data                 ? if_absent
           : source.dtype == DType::f32 ? bits_as<float>(wide)
                                        : unpack(narrow, source.dtype).x;
  }
};

__device__ inline void store_float(void* data, int64_t i, DType dtype, float value) {
  if (dtype == DType::f32) {
    static_cast<float*>(data)[i] = value;
  } else {
    static_cast<uint16_t*>(data)[i] = static_cast<uint16_t>(pack(value, 0, dtype));
  }
}

// Eight neighbouring elements: the unit of vector loads and stores.
struct Octet {
  float value[8] = {};

  __device__ float& operator[](int i) { return value[i]; }
  __device__ float operator[](int i) const { return value[i]; }
};

__device__ inline Octet unpack_octet(uint4 pairs, DType dtype) {
  const float2 a = unpack(pairs.x, dtype), b = unpack(pairs.y, dtype);
  const float2 c = unpack(pairs.z, dtype), d = unpack(pairs.w, dtype);
  return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

__device__ inline uint4 pack_octet(const Octet& x, DType dtype) {
  return {pack(x[0], x[1], dtype), pack(x[2], x[3], dtype), pack(x[4], x[5], dtype), pack(x[6], x[7], dtype)};
}

// Elements 8i to 8i + 7 of a 16-byte aligned row of fp32, fp16 or bf16.
__device__ inline Octet load_octet(const void* row, int i, DType dtype) {
  if (dtype != DType::f32) return unpack_octet(static_cast<const uint4*>(row)[i], dtype);
  const float4 a = static_cast<const float4*>(row)[2 * i], b = static_cast<const float4*>(row)[2 * i + 1];
  return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

__device__ inline void store_octet(void* row, int i, DType dtype, const Octet& x) {
  if (dtype == DType::f32) {
    static_cast<float4*>(row)[2 * i] = {x[0], x[1], x[2], x[3]};
    static_cast<float4*>(row)[2 * i + 1] = {x[4], x[5], x[6], x[7]};
  } else {
    static_cast<uint4*>(row)[i] = pack_octet(x, dtype);
  }
}

// Whether every row starts on a 16-byte boundary.
template <int kOuter>
bool is_aligned(const Rows<kOuter>& rows) {
  auto bits = reinterpret_cast<uintptr_t>(rows.data);
  for (const int64_t stride : rows.stride) bits |= stride * bytes_of(rows.dtype);
  return bits % 16 == 0;
}

}  // namespace decodeops
