// Host model of csrc/device/evict_first.cuh.
#pragma once

#include <vector_types.h>

namespace decodeops {

inline float4 load_evict_first(const float* aligned) { return *reinterpret_cast<const float4*>(aligned); }

inline void store_evict_first(float* aligned, float4 x) { *reinterpret_cast<float4*>(aligned) = x; }

}  // namespace decodeops
