// Parameters and launchers of the norm family. Launchers are never called with an empty output.
#pragma once

#include "core/gpu.h"
#include "core/views.h"

namespace decodeops::norm {

// If `columns` is a multiple of 8, all rows are 16-byte aligned.
struct RmsnormParams {
  Rows<1> x;         // [rows, columns]
  Rows<1> residual;  // As x, which is added to it; the sum is what is normalised. Optional
  Rows<1> out;       // As x, and may be x
  Floats weight;     // [columns], with unit stride
  int rows = 0;
  int columns = 0;
  float eps = 0;
  float weight_offset = 0;
};

// Serves both rmsnorm and fused_add_rmsnorm.
void rmsnorm(const RmsnormParams& params, const Gpu& gpu);

}  // namespace decodeops::norm
