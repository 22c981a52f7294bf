// The strip kernel's launcher.
#pragma once

#include "gemv/kernels.h"

namespace decodeops::gemv {

// Launches it if it suits the problem, and says so.
bool try_strips(const Problem& problem, DType weight_type, const Gpu& gpu);

}  // namespace decodeops::gemv
