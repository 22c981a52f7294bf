// Parameters and launchers of the sampling family. Launchers are never called with an empty output.
#pragma once

#include "core/gpu.h"
#include "core/views.h"

namespace decodeops::sampling {

struct ArgmaxParams {
  Rows<1> logits;          // [rows, columns]; any alignment
  int32_t* out = nullptr;  // [rows]
  int rows = 0;
  int columns = 0;
};

void argmax(const ArgmaxParams& params, const Gpu& gpu);

}  // namespace decodeops::sampling
