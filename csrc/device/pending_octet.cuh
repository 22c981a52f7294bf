// Loads for short kernels, whose time is that of one trip to memory.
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

  // Depends on each of the loads.
  __device__ uint32_t trace() const { return low_.x ^ high_.x; }

 private:
  uint4 low_ = {}, high_ = {};
};

// Makes the loads travel together. Left alone, the compiler saves registers by starting some of them only
// once others have landed, and it moves them across barriers to do so.
template <int kCount, class... Pending>
__device__ inline void wait_for_all(const Pending (&... octets)[kCount]) {
  uint32_t mixed = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) mixed ^= (octets[i].trace() ^ ...);
  if (mixed == 1) __nanosleep(0);  // A use that the compiler cannot drop
}

}  // namespace decodeops
