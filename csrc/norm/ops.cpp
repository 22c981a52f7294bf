// Schemas, checks and allocation of the norm family.
#include "binding/checks.h"
#include "binding/in_place.h"
#include "binding/registry.h"
#include "binding/to_views.h"
#include "norm/kernels.h"

namespace decodeops::norm {
namespace {

using namespace binding;

constexpr int kMaxColumns = 1 << 24;

// Checks what both ops take, and returns the parameters without their tensors.
RmsnormParams check_norm(Call& call) {
  const Tensor& x = call.tensor("x");
  const Tensor& weight = call.tensor("weight");
  expect_float(x);
  RmsnormParams params;
  params.rows = expect_rows(x, "[..., H]");
  params.columns = expect_count(x, "columns", x.size(-1), 1, kMaxColumns);
  expect_float(weight);
  expect_shape(weight, {params.columns}, "[H]");
  params.eps = expect_non_negative(call, "eps");
  params.weight_offset = call.flag("add_one") ? 1 : 0;
  return params;
}

Rows<1> matrix(Tensor& tensor) { return flat_rows(tensor, tensor.size(-1) % 8 == 0 ? kVectorBytes : 1); }

void rmsnorm_op(Call& call) {
  Tensor& x = call.tensor("x");
  RmsnormParams params = check_norm(call);
  if (!call.runs_kernels()) return;

  const Tensor& out = call.output(0, x.shape(), x.type());
  if (params.rows == 0) return;
  params.x = matrix(x);
  params.out = {out.data(), {params.columns}, dtype_of(out)};
  params.weight = aligned_floats(call.tensor("weight"));
  rmsnorm(params, call.gpu());
}

void fused_add_rmsnorm_op(Call& call) {
  const Tensor& x = call.tensor("x");
  const Tensor& residual = call.tensor("residual");
  RmsnormParams params = check_norm(call);
  expect_type_of(residual, x);
  expect_shape_of(residual, x);
  if (!call.runs_kernels()) return;

  if (params.rows == 0) return;
  Tensor working_x = working_view(x), working_residual = working_view(residual);
  params.x = params.out = matrix(working_x);
  params.residual = matrix(working_residual);
  params.weight = aligned_floats(call.tensor("weight"));
  rmsnorm(params, call.gpu());
  write_back(residual, working_residual);
  write_back(x, working_x);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(DECODEOPS_NAMESPACE, m) {
  define<rmsnorm_op>(m, "rmsnorm(Tensor x, Tensor weight, float eps=1e-6, *, bool add_one=False) -> Tensor");
  define<fused_add_rmsnorm_op>(m,
                               "fused_add_rmsnorm(Tensor(a!) x, Tensor(b!) residual, Tensor weight, "
                               "float eps=1e-6, *, bool add_one=False) -> ()");
}

}  // namespace decodeops::norm
