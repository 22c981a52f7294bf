// Checks and views of the arguments that gemv, gemv_int4, scaled_gemv and fp4_gemv share.
#pragma once

#include <utility>

#include "binding/call.h"
#include "binding/weights.h"
#include "gemv/kernels.h"

namespace decodeops::gemv {

Problem problem_for(const binding::Call& call, const binding::WeightShape& shape);

// Returns M.
int check_x(const binding::Tensor& x, int columns, const binding::Tensor& weight);

// Follows the checks of the weight and of x, and makes the rest. Then it allocates the result, and fills in
// the operands other than scales. Returns false if there is nothing to launch: the result is empty, or the
// reference's.
bool prepare_product(binding::Call& call, Problem& problem);

// The L and M strides of x or its scales. Under a single matrix, all leading dimensions make up M.
std::pair<int64_t, int64_t> activation_strides(binding::Tensor& tensor, const binding::Tensor& weight);

void set_x(Problem& problem, binding::Tensor& x, const binding::Tensor& weight);

}  // namespace decodeops::gemv
