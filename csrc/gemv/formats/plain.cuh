// Weights of x's own type, with no scales along K: fp16, bf16, or int8.
#pragma once

#include "gemv/formats/format.cuh"

namespace decodeops::gemv {

template <class T>
struct Plain : Undecoded<T, NoScales> {
  static constexpr bool kIsExact = std::is_same_v<T, int8_t>;
  static constexpr TileCost kCost = kIsExact ? TileCost{2, 0.86f} : TileCost{23, 1.8f};

  __device__ Plain(const Call&, const NoScales&, int) {}

  template <class Sums, class Span>
  __device__ void promote(Sums& sums, const Span& span) const {
    add_span(sums, span);
  }
};

}  // namespace decodeops::gemv
