// Chooses the kernel for a product. docs/gemv-kernel.md explains their shapes.
#pragma once

#include "gemv/narrow/kernel.cuh"
#include "gemv/wide/kernel.cuh"

namespace decodeops::gemv {

template <class Format>
Call call_for(const Problem& problem, const SideArrays& sides) {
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
  return call;
}

// Says whether it launched.
template <class Format>
bool try_narrow(const Problem& problem, const SideArrays& sides, const Gpu& gpu) {
  if (problem.batch_invariant) return false;  // The wide kernel adds in one order for every number of rows
  const auto call = plan_narrow(call_for<Format>(problem, sides), narrow_format<Format>(), gpu.device);
  if (!call || (problem.norm_weight.data && !call->can_normalize())) return false;
  launch_narrow<Format>(*call, gpu);
  return true;
}

template <class Format>
bool launch_product(const Problem& problem, const SideArrays& sides, const Gpu& gpu) {
  if (!problem.has_byte_x() && try_narrow<Format>(problem, sides, gpu)) return true;
  if (problem.norm_weight.data) return false;
  launch_wide<Format>(call_for<Format>(problem, sides), gpu);
  return true;
}

}  // namespace decodeops::gemv
