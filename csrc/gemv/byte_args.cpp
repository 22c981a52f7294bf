#include "gemv/byte_args.h"

#include "binding/checks.h"
#include "binding/to_views.h"
#include "binding/weights.h"
#include "gemv/quantized_args.h"

namespace decodeops::gemv {
namespace {

using namespace binding;

bool is_one_value(const Tensor& scales) { return scales.rank() <= 1 && scales.elements() == 1; }

// Of scales with the weight's rank.
bool is_by_row(const Tensor& scales, int rows) {
  return scales.size(-1) == 1 && (scales.size(-2) == 1 || scales.size(-2) == rows);
}

bool weight_scales_fit(const Tensor& scales, const Tensor& weight, const Problem& problem) {
  if (scales.rank() <= 1) return is_one_value(scales) || scales.size(0) == problem.n;
  if (scales.rank() != weight.rank() || (scales.rank() == 3 && scales.size(0) != problem.batches))
    return false;
  return is_by_row(scales, problem.n) ||
         (scales.size(-2) == scale_blocks(problem.n) && scales.size(-1) == scale_blocks(problem.k));
}

bool x_scales_fit(const Tensor& scales, const Tensor& x, int64_t groups, bool has_batch) {
  const Dims rows = x.shape().without_last();
  if (is_one_value(scales) || scales.shape().equals(rows)) return true;
  if (scales.rank() != x.rank()) return false;
  if (scales.elements() == 1 || (has_batch && scales.shape().equals({x.size(0), 1, 1}))) return true;
  return scales.shape().without_last().equals(rows) && (scales.size(-1) == 1 || scales.size(-1) == groups);
}

}  // namespace

void check_weight_scales(Call& call, const Problem& problem) {
  const Tensor &weight = call.tensor("weight"), &scales = call.tensor("weight_scales");
  expect_type(scales, {Type::f32});
  if (weight_scales_fit(scales, weight, problem)) return;
  const char* batch = weight.rank() == 3 ? "L, " : "";
  scales.label().must_be("one value, or of shape [N], [", batch, "1, 1], [", batch, "N, 1] or [", batch,
                         "ceil(N / 128), ceil(K / 128)] for a weight of ", weight.shape(), ", got ",
                         scales.shape());
}

void check_x_scales(Call& call, const Problem& problem, bool takes_groups) {
  const Tensor &x = call.tensor("x"), &scales = call.tensor("x_scales");
  if (is_float(x.type())) return expect_none(scales, x);
  expect_type(expect_given(call, "x_scales", x), {Type::f32});
  const bool has_batch = call.tensor("weight").rank() == 3;
  if (x_scales_fit(scales, x, takes_groups ? scale_blocks(problem.k) : 1, has_batch)) return;
  scales.label().must_be("one value, or of shape ", has_batch ? "[L, 1, 1], " : "",
                         takes_groups ? "[...], [..., 1] or [..., ceil(K / 128)]" : "[...] or [..., 1]",
                         " for an x of ", x.shape(), ", got ", scales.shape());
}

void set_weight_scales(Call& call, Problem& problem) {
  const Tensor& scales = call.tensor("weight_scales");
  const auto* data = static_cast<const float*>(scales.data());
  if (scales.rank() <= 1) {
    problem.alpha = per_row(scales);
  } else if (is_by_row(scales, problem.n)) {
    problem.alpha = {data, {broadcast_stride(scales, -3), scales.stride(-2)}};
  } else {
    problem.bytes.block_scales = {data, {broadcast_stride(scales, -3), scales.stride(-2), scales.stride(-1)}};
  }
}

void set_x_scales(Call& call, Problem& problem) {
  const Tensor& x = call.tensor("x");
  Tensor& scales = call.tensor("x_scales");
  if (!scales) return;
  Strided<const float, 3>& view = problem.bytes.x_scales;
  if (scales.elements() > 1) {
    if (scales.rank() < x.rank()) {
      std::vector<int64_t> strides(scales.strides().begin(), scales.strides().end());
      strides.push_back(1);
      scales = scales.view(x.shape().with_last(1), strides);
    }
    const bool has_batch = call.tensor("weight").rank() == 3;
    view.stride[1] = has_batch ? scales.stride(1) : flatten_rows(scales);
    view.stride[0] = has_batch ? scales.stride(0) : 0;
    view.stride[2] = scales.stride(-1);
  }
  view.data = static_cast<const float*>(scales.data());
}

}  // namespace decodeops::gemv
