// Parameters and launchers of the activation family. Launchers are never called with an empty output.
#pragma once

#include "core/gpu.h"
#include "core/views.h"

namespace decodeops::activation {

enum class Function { silu, gelu, gelu_tanh };

// If `columns` is a multiple of 8, all rows are 16-byte aligned.
struct GateParams {
  Rows<1> x;    // [rows, 2 * columns]: the gates, then what they multiply
  Rows<1> out;  // [rows, columns]
  int rows = 0;
  int columns = 0;
  Function function = Function::silu;
};

// Serves both silu_and_mul and gelu_and_mul.
void activate_and_mul(const GateParams& params, const Gpu& gpu);

}  // namespace decodeops::activation
