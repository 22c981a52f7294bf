// Chooses the kernel for a product. docs/gemv-kernel.md explains their shapes.
#pragma once

#include "gemv/narrow.cuh"
#include "gemv/wide.cuh"

namespace decodeops::gemv {

template <class Format>
void launch_product(const Problem& problem, const typename Format::Params& format, const Gpu& gpu) {
  Call<Format> call;
  static_cast<Problem&>(call) = problem;
  call.format = format;
  call.chunks = ceil_div(problem.k, Format::kInputs);
  call.row_bytes = problem.k / 8 * (8 * kUnitRowBytes / Format::kInputs);
  call.head = tune("HEAD", 2);
  // The wide kernel adds in one order for every number of rows.
  if (problem.batch_invariant || tune("WIDE", 0) || !launch_narrow(call, gpu)) launch_wide(call, gpu);
}

}  // namespace decodeops::gemv
