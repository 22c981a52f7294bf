// Checks and views of 8-bit operands and their scales.
#pragma once

#include "binding/call.h"
#include "gemv/kernels.h"

namespace decodeops::gemv {

// These two follow the checks of the weight and of x. A float x takes no scales, and any other needs them.
void check_weight_scales(binding::Call& call, const Problem& problem);
void check_x_scales(binding::Call& call, const Problem& problem, bool takes_groups);

// Scales for whole rows of the weight become alpha.
void set_weight_scales(binding::Call& call, Problem& problem);
void set_x_scales(binding::Call& call, Problem& problem);

}  // namespace decodeops::gemv
