#include "gemv/dispatch.cuh"

namespace decodeops::gemv {

void gemv(const Problem& problem, const Gpu& gpu) {
  if (problem.x.dtype == DType::f16) {
    launch_product<Plain<half>>(problem, {}, gpu);
  } else {
    launch_product<Plain<bfloat16>>(problem, {}, gpu);
  }
}

}  // namespace decodeops::gemv
