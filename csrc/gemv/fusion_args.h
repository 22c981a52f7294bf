// Checks and views of the fusions that all products take, those with experts too.
#pragma once

#include "binding/call.h"
#include "binding/to_views.h"
#include "gemv/kernels.h"

namespace decodeops::gemv {

// They end every product's schema.
constexpr const char* kFusionSchema =
    "Tensor? norm_weight=None, float norm_eps=1e-6, bool gated=False, Tensor? residual=None, "
    "str? activation=None, float? gate_limit=None, str? gate_layout=None) -> Tensor";

// For the names that `activation` takes.
Activation expect_activation(const binding::Call& call, const char* name);

// Checks all but the residual, whose shape the op knows. Returns the outputs of a row.
int check_fusions(binding::Call& call, Problem& problem, bool stacks_by_default);

// Of `bias`, `norm_weight` and `residual`.
void set_fusions(binding::Call& call, Problem& problem);

// For what broadcasts to two dimensions.
inline FloatRows float_rows(const binding::Tensor& tensor) {
  return {binding::floats(tensor), tensor ? binding::broadcast_stride(tensor, -2) : 0};
}

}  // namespace decodeops::gemv
