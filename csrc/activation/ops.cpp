// Schemas, checks and allocation of the activation family.
#include "activation/kernels.h"
#include "binding/checks.h"
#include "binding/registry.h"
#include "binding/to_views.h"

namespace decodeops::activation {
namespace {

using namespace binding;

constexpr int kMaxColumns = 1 << 24;

void gate(Call& call, Function function) {
  Tensor& x = call.tensor("x");
  expect_float(x);
  GateParams params;
  params.rows = expect_rows(x, "[..., 2 * H]");
  if (x.size(-1) % 2 != 0) x.label().must_be("of shape [..., 2 * H], got ", x.shape());
  params.columns = expect_count(x, "columns in each half", x.size(-1) / 2, 1, kMaxColumns);
  if (!call.runs_kernels()) return;

  const Tensor& out = call.output(0, x.shape().with_last(params.columns), x.type());
  if (params.rows == 0) return;
  params.x = flat_rows(x, params.columns % 8 == 0 ? kVectorBytes : 1);
  params.out = {out.data(), {params.columns}, dtype_of(out)};
  params.function = function;
  activate_and_mul(params, call.gpu());
}

void silu_and_mul_op(Call& call) { gate(call, Function::silu); }

void gelu_and_mul_op(Call& call) { gate(call, call.flag("tanh") ? Function::gelu_tanh : Function::gelu); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(DECODEOPS_NAMESPACE, m) {
  define<silu_and_mul_op>(m, "silu_and_mul(Tensor x) -> Tensor");
  define<gelu_and_mul_op>(m, "gelu_and_mul(Tensor x, *, bool tanh=False) -> Tensor");
}

}  // namespace decodeops::activation
