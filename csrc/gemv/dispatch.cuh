// Chooses the kernel for a product. docs/gemv-kernel.md explains their shapes.
#pragma once

#include "gemv/narrow.cuh"
#include "gemv/wide.cuh"

namespace decodeops::gemv {

template <class Format>
bool launch_product(const Problem& problem, const SideArrays& sides, const Gpu& gpu) {
  Call call;
  static_cast<Problem&>(call) = problem;
  call.sides = sides;
  call.sides.find_ends(problem.batches, problem.n);
  call.chunks = ceil_div(problem.k, Format::kInputs);
  call.row_bytes = problem.k / 8 * (8 * kUnitRowBytes / Format::kInputs);
  call.output_scale = Format::kOutputScale;
  call.fuses_outputs = problem.gated || problem.residual.data;
  call.out_rows = problem.m;
  call.terms = problem.x.dtype == DType::f32 ? 3 : 1;
  // The wide kernel adds in one order for every number of rows.
  const auto narrow =
      problem.batch_invariant
          ? std::nullopt
          : plan_narrow(call, Format::kInputs,
                        narrow_stages<Format>(problem.m * int64_t{call.terms} > 8 ? 2 : 1), gpu.device);
  if (problem.norm_weight.data && !(narrow && narrow->can_normalize())) return false;
  narrow ? launch_narrow<Format>(*narrow, gpu) : launch_wide<Format>(call, gpu);
  return true;
}

}  // namespace decodeops::gemv
