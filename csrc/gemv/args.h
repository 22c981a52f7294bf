// Checks of the products' arguments, and views of them for a Problem.
#pragma once

#include <utility>

#include "binding/call.h"
#include "binding/to_views.h"
#include "binding/weights.h"
#include "gemv/kernels.h"

namespace decodeops::gemv {

// A lane loads the scales of 32 inputs at once.
constexpr int fp4_scale_alignment(int group_size) { return 32 / group_size; }

constexpr int64_t scale_blocks(int size) { return (size + kScaleBlock - 1) / kScaleBlock; }

inline bool is_packed_fp4(const binding::Tensor& tensor) {
  return tensor.type() == binding::Type::u8 || tensor.type() == binding::Type::e2m1x2;
}

// For what the dtype of `owner` has no use for.
inline void expect_none(const binding::Tensor& tensor, const binding::Tensor& owner) {
  if (tensor)
    tensor.label().must_be("None when ", owner.label().argument, " is ", owner.type(), ", got a tensor");
}

// For what it cannot do without.
inline const binding::Tensor& expect_given(binding::Call& call, const char* name,
                                           const binding::Tensor& owner) {
  if (!call.tensor(name))
    call.label(name).must_be("given when ", owner.label().argument, " is ", owner.type(), ", got None");
  return call.tensor(name);
}

// Copies scales or zeros if it must. The caller's promise does not cover a copy that is still being written.
inline void align_constant(Problem& problem, binding::Tensor& tensor, int64_t bytes) {
  if (tensor && binding::align_rows(tensor, static_cast<int>(bytes))) problem.constant_weights = false;
}

// In byte_args.cpp: 8-bit operands and their scales.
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

// In fusion_args.cpp: the fusions. This ends every product's schema.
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

// In product_args.cpp: what the ops without experts share.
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
