#include "gemv/dispatch.cuh"

namespace decodeops::gemv {

bool gemv(const Problem& problem, const Gpu& gpu) {
  if (problem.x.dtype == DType::f16) {
    return launch_product<Plain<half>>(problem, {}, gpu);
  } else {
    return launch_product<Plain<bfloat16>>(problem, {}, gpu);
  }
}

}  // namespace decodeops::gemv
