#include "gemv/experts.cuh"

namespace decodeops::gemv {
namespace {

SideArray side_array(const void* data, const int64_t (&strides)[2], int entry_bytes, int groups) {
  SideArray array;
  array.data = static_cast<const char*>(data);
  array.batch_stride = strides[0] * entry_bytes;
  array.row_stride = strides[1] * entry_bytes;
  array.entry_bytes = entry_bytes;
  array.row_bytes = groups * entry_bytes;
  return array;
}

SideArrays side_arrays(const Problem& problem, const ExpertScales& from) {
  const auto& [format, scales, zeros, group_size] = from;
  if (!scales.data) return {};
  const int groups = ceil_div(problem.k, group_size);
  SideArrays sides = {side_array(scales.data, scales.stride, bytes_of(scales.dtype), groups),
                      side_array(zeros.data, zeros.stride, 1, groups), Divisor(group_size), scales.dtype};
  sides.find_ends(problem.batches,
                  format == ExpertFormat::fp8 ? ceil_div(problem.n, kScaleBlock) : problem.n);
  return sides;
}

template <class T>
void launch_format(const ExpertCall& call, const ExpertScales& scales, const Gpu& gpu) {
  if (scales.format == ExpertFormat::plain) return launch_experts<Plain<T>>(call, gpu);
  if (scales.format == ExpertFormat::fp8) return launch_experts<BlockFp8<T>>(call, gpu);
  if (scales.format == ExpertFormat::fp4) return launch_experts<Fp4<T>>(call, gpu);
  if (scales.group_size % 128 != 0 && scales.group_size < call.k)
    return launch_experts<Int4<T, 32, true>>(call, gpu);
  scales.zeros.data ? launch_experts<Int4<T, 128, true>>(call, gpu)
                    : launch_experts<Int4<T, 128, false>>(call, gpu);
}

}  // namespace

void moe_gemv(const Problem& problem, const Routing& routing, const ExpertScales& scales, const Gpu& gpu) {
  ExpertCall call = {};
  static_cast<Problem&>(call) = problem;
  call.routing = routing;
  call.sides = side_arrays(problem, scales);
  problem.x.dtype == DType::f16 ? launch_format<half>(call, scales, gpu)
                                : launch_format<bfloat16>(call, scales, gpu);
}

}  // namespace decodeops::gemv
