#include "gemv/dispatch.cuh"

namespace decodeops::gemv {
namespace {

template <class Operand>
void launch_int4(const Problem& problem, const Int4Params& format, const Gpu& gpu) {
  if (format.group_size % 128 != 0 && format.group_size < problem.k) {
    launch_product<Int4<Operand, 32, true>>(problem, format, gpu);
  } else if (format.zeros.data) {
    launch_product<Int4<Operand, 128, true>>(problem, format, gpu);
  } else {
    launch_product<Int4<Operand, 128, false>>(problem, format, gpu);
  }
}

}  // namespace

void gemv_int4(const Problem& problem, const Int4Scales& scales, const Gpu& gpu) {
  const Int4Params format = {scales, Divisor(scales.group_size), bytes_of(scales.dtype)};
  problem.x.dtype == DType::f16 ? launch_int4<half>(problem, format, gpu)
                                : launch_int4<bfloat16>(problem, format, gpu);
}

}  // namespace decodeops::gemv
