// What the bindings of all products, those with experts too, ask of quantised operands.
#pragma once

#include "binding/call.h"
#include "binding/to_views.h"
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

}  // namespace decodeops::gemv
