// Checks that several ops of the attention family share.
#include "attention/ops.h"

namespace decodeops::attention {

using namespace binding;

void check_destinations(const Call& call, const Tensor& model, Dims lse_shape, const char* lse_layout) {
  check_out_and_lse(call, model, lse_shape, lse_layout);
  const Tensor& out = call.destination(kOut);
  if (!out.has_rows_aligned_to(1)) {
    out.label().must_be("laid out with an innermost stride of 1, got strides ", out.strides());
  }
}

}  // namespace decodeops::attention
