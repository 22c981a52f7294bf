// Checks and views of 8-bit operands and their scales.
#pragma once

#include "binding/call.h"
#include "gemv/kernels.h"

namespace decodeops::gemv {

void expect_scale_type(const binding::Tensor& scales);

// These follow the checks of the weight and of x, in this order. An 8-bit x needs scales. A float one takes
// none, unless it is to be quantised under a given scale.
void check_quantize_x(binding::Call& call, Problem& problem);
void check_weight_scales(binding::Call& call, const Problem& problem);
void check_x_scales(binding::Call& call, const Problem& problem, bool takes_groups);

// For a weight with block scales, after the fusions' checks. Eight ups must not straddle two blocks.
void check_stacked_blocks(const binding::Call& call, const Problem& problem);
bool has_block_scales(binding::Call& call, const Problem& problem);

BlockScaleTensor block_scales(const binding::Tensor& scales);

// Scales for whole rows of the weight become alpha.
void set_weight_scales(binding::Call& call, Problem& problem);
void set_x_scales(binding::Call& call, Problem& problem);

}  // namespace decodeops::gemv
