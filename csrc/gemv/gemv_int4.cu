#include "gemv/byte_formats.cuh"
#include "gemv/dispatch.cuh"

namespace decodeops::gemv {
namespace {

template <class Operand>
bool launch_int4(const Problem& problem, const SideArrays& sides, const Gpu& gpu) {
  if (has_short_groups(sides.group.value, problem.k)) {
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
  // Windows of scales are sized by the group, so a short row's only one counts as a whole span.
  const int group_size = groups == 1 ? round_up(problem.k, 128) : scales.group_size;
  const SideArrays sides = {
      side_array(scales.scales.data, {0, scales.scales.stride[0]}, bytes_of(scales.dtype), groups),
      side_array(scales.zeros.data, {0, scales.zeros.stride[0]}, 1, groups), Divisor(group_size),
      scales.dtype};
  const bool keeps_bytes =
      problem.has_byte_x() && !problem.x_perm.data && !has_short_groups(sides.group.value, problem.k);
  if (keeps_bytes && try_narrow<Int4ByInt8>(problem, sides, gpu)) return true;
  return problem.x.dtype == DType::f16 || problem.has_byte_x() ? launch_int4<half>(problem, sides, gpu)
                                                               : launch_int4<bfloat16>(problem, sides, gpu);
}

}  // namespace decodeops::gemv
