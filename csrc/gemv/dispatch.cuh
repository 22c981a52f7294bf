// Chooses the kernel for a product. docs/gemv-kernel.md explains their shapes.
#pragma once

#include "gemv/narrow.cuh"
#include "gemv/wide.cuh"

namespace decodeops::gemv {

template <class Format>
void launch_product(const Problem& problem, const SideArrays& sides, const Gpu& gpu) {
  const int row_bytes = problem.k / 8 * (8 * kUnitRowBytes / Format::kInputs);
  const Call call = {problem, sides, ceil_div(problem.k, Format::kInputs), row_bytes, Format::kOutputScale};
  // The wide kernel adds in one order for every number of rows.
  if (problem.batch_invariant || tune("WIDE", 0) || !launch_narrow<Format>(call, gpu))
    launch_wide<Format>(call, gpu);
}

}  // namespace decodeops::gemv
