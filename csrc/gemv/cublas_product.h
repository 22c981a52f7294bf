// A product by cuBLAS, after dequantising. With enough rows of x that is faster than decoding in the
// mainloop.
#pragma once

#include "binding/call.h"
#include "gemv/kernels.h"

namespace decodeops::gemv {

// Whether the call asks for nothing that cuBLAS's product lacks.
bool suits_cublas(binding::Call& call, const Problem& problem, const Weights& weights);

void multiply_by_cublas(binding::Call& call, Problem problem, const Weights& weights);

}  // namespace decodeops::gemv
