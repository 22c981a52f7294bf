#include "gemv/dispatch.cuh"

namespace decodeops::gemv {

bool fp4_gemv(const Problem& problem, const Fp4Scales& scales, const Gpu& gpu) {
  const auto& [data, strides] = scales.scales;
  const SideArrays sides = {side_array(data, strides, 1, problem.k / 16), {}, Divisor(16)};
  // Scaled FP4 values of x are exact in fp16, whose weights are the cheaper to scale.
  if (problem.x.dtype == DType::f16 || problem.x.dtype == DType::e2m1x2) {
    return launch_product<Fp4<half>>(problem, sides, gpu);
  } else {
    return launch_product<Fp4<bfloat16>>(problem, sides, gpu);
  }
}

}  // namespace decodeops::gemv
