// The one product that is left to cuBLAS. The tests' emulator replaces cublas.cu.
#pragma once

#include "core/gpu.h"
#include "core/views.h"

namespace decodeops::cublas {

// out = x * transposed(weight) + bias. All have one 16-bit dtype and start on 16-byte boundaries, as do the
// rows of x and of the weight.
struct Linear {
  int m = 0, n = 0, k = 0;
  Rows<1> x;                   // [M, K], with a stride from K to 2^31 - 1
  Rows<1> weight;              // [N, K], likewise
  const void* bias = nullptr;  // [N], dense; optional
  void* out = nullptr;         // [M, N], contiguous
};

// Sums stay in fp32 until the one rounding, in split-K too. `handle` is a cublasHandle_t of the current
// device.
void multiply(const Linear& linear, void* handle, const Gpu& gpu);

}  // namespace decodeops::cublas
