#include "gemv/byte_formats.cuh"
#include "gemv/dispatch.cuh"
#include "gemv/strips/launch.h"

namespace decodeops::gemv {

bool scaled_gemv(const Problem& problem, DType weight_type, const Gpu& gpu) {
  if (try_strips(problem, weight_type, gpu)) return true;
  SideArrays sides;
  sides.weight_type = weight_type;
  // Both hold any 8-bit value, and fp16 is the cheaper to widen to.
  if (problem.x.dtype == DType::bf16 || problem.x.dtype == DType::f32) {
    return launch_product<Bytes<bfloat16>>(problem, sides, gpu);
  } else {
    return launch_product<Bytes<half>>(problem, sides, gpu);
  }
}

}  // namespace decodeops::gemv
