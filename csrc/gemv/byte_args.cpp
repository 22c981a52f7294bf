// Checks and views of 8-bit operands and their scales.
#include "binding/checks.h"
#include "gemv/args.h"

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

bool has_x_for_each_matrix(Call& call, const Problem& problem) {
  return call.tensor("weight").rank() == 3 && !problem.has_experts();
}

// For the scales that kernels take in no other dtype.
void widen(Tensor& scales) {
  if (scales.type() == Type::f32) return;
  Tensor wide = Tensor::allocate(scales.shape(), Type::f32, scales.device(), scales.label());
  wide.copy_from(scales);
  scales = std::move(wide);
}

}  // namespace

void expect_scale_type(const Tensor& scales) { expect_type(scales, {Type::f32, Type::bf16, Type::e8m0}); }

void check_quantize_x(Call& call, Problem& problem) {
  const Tensor &weight = call.tensor("weight"), &x = call.tensor("x");
  const int choice = expect_choice(call, "quantize_x", {"tensor", "row", "group", "group_e8m0"});
  problem.prologue.quantization = Quantization(choice);
  if (!choice) return;
  const bool weight_suits = weight.type() == Type::e4m3 || weight.type() == Type::i8;
  if (weight_suits && is_float(x.type())) return;
  const Tensor& cause = weight_suits ? x : weight;
  call.label("quantize_x")
      .must_be("None when ", cause.label().argument, " is ", cause.type(), ", got '",
               *call.text("quantize_x"), "'");
}

void check_weight_scales(Call& call, const Problem& problem) {
  const Tensor &weight = call.tensor("weight"), &scales = call.tensor("weight_scales");
  expect_scale_type(scales);
  if (weight_scales_fit(scales, weight, problem)) return;
  const char* batch = weight.rank() == 3 ? "L, " : "";
  scales.label().must_be("one value, or of shape [N], [", batch, "1, 1], [", batch, "N, 1] or [", batch,
                         "ceil(N / 128), ceil(K / 128)] for a weight of ", weight.shape(), ", got ",
                         scales.shape());
}

void check_x_scales(Call& call, const Problem& problem, bool takes_groups) {
  const Tensor &x = call.tensor("x"), &scales = call.tensor("x_scales");
  if (problem.prologue.quantization == Quantization::tensor) {
    if (!scales) call.label("x_scales").must_be("given when quantize_x is 'tensor', got None");
    expect_scale_type(scales);
    return expect_one_element(scales);
  }
  if (is_float(x.type())) return expect_none(scales, x);
  expect_scale_type(expect_given(call, "x_scales", x));
  const bool has_batch = has_x_for_each_matrix(call, problem);
  if (x_scales_fit(scales, x, takes_groups ? scale_blocks(problem.k) : 1, has_batch)) return;
  scales.label().must_be("one value, or of shape ", has_batch ? "[L, 1, 1], " : "",
                         takes_groups ? "[...], [..., 1] or [..., ceil(K / 128)]" : "[...] or [..., 1]",
                         " for an x of ", x.shape(), ", got ", scales.shape());
}

bool has_block_scales(Call& call, const Problem& problem) {
  const Tensor& scales = call.tensor("weight_scales");
  return scales.rank() > 1 && !is_by_row(scales, problem.n);
}

void check_stacked_blocks(const Call& call, const Problem& problem) {
  constexpr int kMultiple = 16;
  if (problem.epilogue.is_stacked && problem.n % kMultiple != 0 && problem.n > kScaleBlock)
    call.label("weight").must_be("of a multiple of ", kMultiple,
                                 " rows when gates are stacked under block scales, got ", problem.n);
}

BlockScaleTensor block_scales(const Tensor& scales) {
  if (!scales) return {};
  const int64_t bytes = scales.element_bytes();
  return {{static_cast<const uint8_t*>(scales.data()),
           {broadcast_stride(scales, -3) * bytes, scales.stride(-2) * bytes, scales.stride(-1) * bytes}},
          static_cast<int>(bytes)};
}

void set_weight_scales(Call& call, Problem& problem) {
  Tensor& scales = call.tensor("weight_scales");
  if (has_block_scales(call, problem)) return void(problem.block_scales = block_scales(scales));
  if (scales.type() == Type::e8m0) widen(scales);
  if (scales.rank() > 1) scales = scales.view(scales.shape().without_last(), scales.strides().without_last());
  problem.epilogue.alpha = float_rows(scales);
}

void set_x_scales(Call& call, Problem& problem) {
  const Tensor& x = call.tensor("x");
  Tensor& scales = call.tensor("x_scales");
  if (!scales) return;
  widen(scales);
  Strided<const float, 3>& view = problem.x_scales;
  if (scales.elements() > 1) {
    if (scales.rank() < x.rank()) {
      std::vector<int64_t> strides(scales.strides().begin(), scales.strides().end());
      strides.push_back(1);
      scales = scales.view(x.shape().with_last(1), strides);
    }
    const bool has_batch = has_x_for_each_matrix(call, problem);
    view.stride[1] = has_batch ? scales.stride(1) : flatten_rows(scales);
    view.stride[0] = has_batch ? scales.stride(0) : 0;
    view.stride[2] = scales.stride(-1);
  }
  view.data = static_cast<const float*>(scales.data());
}

}  // namespace decodeops::gemv
