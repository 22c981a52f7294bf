// Checks that several ops of the attention family share.
#include "binding/checks.h"

#include "attention/ops.h"

namespace decodeops::attention {

using namespace binding;

void check_destinations(const Call& call, const Tensor& model, Dims lse_shape, const char* lse_layout) {
  const Tensor& out = call.destination(kOut);
  expect_type_of(out, model);
  expect_shape(out, model.shape(), "[tokens, heads, head_size]");
  expect_writable(out);
  if (!out.has_rows_aligned_to(1)) {
    out.label().must_be("laid out with an innermost stride of 1, got strides ", out.strides());
  }
  const Tensor& lse = call.destination(kLse);
  expect_type(lse, {Type::f32});
  expect_shape(lse, lse_shape, lse_layout);
  expect_writable(lse);
}

}  // namespace decodeops::attention
