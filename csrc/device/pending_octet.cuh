// Vector loads that can be in flight together.
#pragma once

#include "device/memory.cuh"

namespace decodeops {

// An octet on its way from memory: load_octet in two steps, so that no conversion stands between one load
// and the next. It holds zeros until it is fetched.
class PendingOctet {
 public:
  __device__ void fetch(const void* row, int i, DType dtype) {
    const uint4* vectors = static_cast<const uint4*>(row) + (dtype == DType::f32 ? 2 * i : i);
    low_ = vectors[0];
    if (dtype == DType::f32) high_ = vectors[1];
  }

  __device__ Octet get(DType dtype) const {
    if (dtype == DType::bf16) return unpack_octet(low_, DType::bf16);
    if (dtype == DType::f16) return unpack_octet(low_, DType::f16);
    const float4 a = bits_as<float4>(low_), b = bits_as<float4>(high_);
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }

 private:
  uint4 low_ = {}, high_ = {};
};

}  // namespace decodeops
