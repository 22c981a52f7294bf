// The narrow kernels that leave an 8-bit x as it is.
#include "gemv/byte_formats.cuh"
#include "gemv/dispatch.cuh"

namespace decodeops::gemv {

bool multiply_keeping_byte_x(const Problem& problem, const SideArrays& sides, const Gpu& gpu) {
  if (!problem.has_byte_x() || problem.x_perm.data) return false;
  if (sides.scales.data) {
    return !has_short_groups(problem, sides) && try_narrow<Int4ByInt8>(problem, sides, gpu);
  }
  if (sides.weight_type != problem.bytes.x_type) return false;
  switch (sides.weight_type) {
    case ByteType::e4m3: return try_narrow<E4m3ByE4m3>(problem, sides, gpu);
    case ByteType::int8: return try_narrow<Int8ByInt8>(problem, sides, gpu);
    default: return false;
  }
}

}  // namespace decodeops::gemv
