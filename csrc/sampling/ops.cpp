// Schemas, checks and allocation of the sampling family.
#include "binding/checks.h"
#include "binding/registry.h"
#include "binding/to_views.h"
#include "sampling/kernels.h"

namespace decodeops::sampling {
namespace {

using namespace binding;

void argmax_op(Call& call) {
  Tensor& logits = call.tensor("logits");
  expect_float(logits);
  if (logits.rank() == 0) logits.label().must_be("of shape [..., vocabulary], got ", logits.shape());
  ArgmaxParams params;
  params.columns = expect_count(logits, "columns", logits.size(-1), 1, kMaxInt);
  params.rows = expect_count(logits, "rows", logits.shape().without_last().product(), 0, kMaxInt);
  if (!call.runs_kernels()) return call.run_reference();

  const Tensor& out = call.output(0, logits.shape().without_last(), Type::i32);
  if (out.elements() == 0) return;
  align_rows(logits, 1);
  const int64_t row_stride = flatten_rows(logits);
  params.logits = {logits.data(), {row_stride}, dtype_of(logits)};
  params.out = static_cast<int32_t*>(out.data());
  argmax(params, call.gpu());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(DECODEOPS_NAMESPACE, m) {
  define<argmax_op>(m, "argmax(Tensor logits) -> Tensor");
}

}  // namespace decodeops::sampling
