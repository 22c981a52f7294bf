// A shorter way for the 8-bit quantisers' commonest calls in decoding.
#pragma once

#include "quantize/kernels.h"

namespace decodeops::quantize {

// Launches a small call on a contiguous x, with groups of 128 or a given scale. Returns false for any other.
bool try_small_dense(const QuantizeBytesParams& params, const Gpu& gpu);

}  // namespace decodeops::quantize
