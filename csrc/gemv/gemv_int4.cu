#include "gemv/byte_formats.cuh"
#include "gemv/dispatch.cuh"

namespace decodeops::gemv {
namespace {

template <class Operand>
bool launch_int4(const Problem& problem, const SideArrays& sides, const Gpu& gpu) {
  if (has_short_groups(problem, sides)) {
    return launch_product<Int4<Operand, 32, true>>(problem, sides, gpu);
  } else if (sides.zeros.data) {
    return launch_product<Int4<Operand, 128, true>>(problem, sides, gpu);
  } else {
    return launch_product<Int4<Operand, 128, false>>(problem, sides, gpu);
  }
}

}  // namespace

bool gemv_int4(const Problem& problem, const Int4Scales& scales, const Gpu& gpu) {
  const int groups = ceil_div(problem.k, scales.group_size);
  const auto side = [&](const auto& array, int bytes) {
    return SideArray{reinterpret_cast<const char*>(array.data),
                     0,
                     array.stride[0] * bytes,
                     bytes,
                     groups * bytes,
                     {},
                     0,
                     nullptr,
                     0};
  };
  const SideArrays sides = {side(scales.scales, bytes_of(scales.dtype)), side(scales.zeros, 1),
                            Divisor(scales.group_size), scales.dtype};
  const bool keeps_bytes = problem.has_byte_x() && !problem.x_perm.data && !has_short_groups(problem, sides);
  if (keeps_bytes && try_narrow<Int4ByInt8>(problem, sides, gpu)) return true;
  return problem.x.dtype == DType::f16 || problem.has_byte_x() ? launch_int4<half>(problem, sides, gpu)
                                                               : launch_int4<bfloat16>(problem, sides, gpu);
}

}  // namespace decodeops::gemv
