// From RoPE to attention, for heads of which each lane holds two octets.
#pragma once

#include "attention/softmax.cuh"
#include "rope/turn.cuh"

namespace decodeops::layers {

template <class T>
constexpr DType kDTypeOf = kIsHalf<T>                    ? DType::f16
                           : std::is_same_v<T, bfloat16> ? DType::bf16
                                                         : DType::e4m3;

// Leaves a query of T in `row`, as attention's products take it. Returns the factor on its scores.
template <class T, class Math>
__device__ float stage_query(char* row, const int (&octets)[2], uint4 first, uint4 second) {
  uint4 pairs[] = {first, second};
  float factor = 1;
  if constexpr (Math::kIsFp8 && !kIsHalf<T>) factor = attention::fit_to_fp16<Math::kBlocks>(pairs);
  for (int i = 0; i < 2; ++i) Math::store_query(row, octets[i], pairs[i]);
  return factor;
}

}  // namespace decodeops::layers
