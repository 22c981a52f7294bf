// Checks of the numbers that turn q . k into a logit, for every family that attends.
#pragma once

#include "binding/call.h"

namespace decodeops::binding {

// The argument sm_scale, or head_size^-0.5 for None.
float expect_sm_scale(const Call& call, int head_size);

// The argument soft_cap, or 0 for None.
float expect_soft_cap(const Call& call);

}  // namespace decodeops::binding
