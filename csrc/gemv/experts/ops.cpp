// Schema, checks and allocation of moe_gemv.
#include <vector>

#include "binding/checks.h"
#include "binding/other_ops.h"
#include "binding/registry.h"
#include "binding/to_views.h"
#include "binding/weights.h"
#include "gemv/experts/kernels.h"
#include "gemv/quantized_args.h"

namespace decodeops::gemv {
namespace {

using namespace binding;

constexpr int kCombinedMultiple = 8;  // Of the columns that moe_combine takes

WeightFormat format_of(const Tensor& weight) {
  expect_type(weight, {Type::f16, Type::bf16, Type::e4m3, Type::i32, Type::u8, Type::e2m1x2});
  if (is_float(weight.type())) return WeightFormat::plain;
  if (is_packed_fp4(weight)) return WeightFormat::fp4;
  return weight.type() == Type::i32 ? WeightFormat::int4 : WeightFormat::bytes;
}

WeightShape check_weight(const Tensor& weight, WeightFormat format) {
  const bool is_int4 = format == WeightFormat::int4;
  const char* layout = is_int4 ? "[E, N, K / 8]" : is_packed_fp4(weight) ? "[E, N, K / 2]" : "[E, N, K]";
  expect_rank(weight, 3, layout);
  expect_count(weight, "experts", weight.size(0), 1, kMaxExperts);
  expect_count(weight, "rows", weight.size(1), 0, kMaxExpertRows);
  return check_sizes(weight, is_int4 ? kInt4PerWord : is_packed_fp4(weight) ? kFp4PerByte : 1, layout);
}

// Returns the inputs that share a scale.
int check_scales(Call& call, WeightFormat format, const WeightShape& shape) {
  const Tensor &weight = call.tensor("weight"), &scales = call.tensor("weight_scales"),
               &zeros = call.tensor("zeros");
  if (format == WeightFormat::int4) {
    expect_float(expect_given(call, "weight_scales", weight));
    const int group_size = check_groups(call, scales, shape);
    expect_type(zeros, {Type::i8});
    expect_shape(zeros, scales.shape(), "[E, N, groups]");
    return group_size;
  }
  expect_none(zeros, weight);
  if (const auto size = call.integer("group_size"))
    call.label("group_size").must_be("None when weight is ", weight.type(), ", got ", *size);
  if (format == WeightFormat::fp4) {
    expect_type(expect_given(call, "weight_scales", weight), {Type::e4m3});
    expect_shape(scales, {shape.batches, shape.n, shape.k / kFp4PerScale}, "[E, N, K / 16]");
    return kFp4PerScale;
  }
  if (format == WeightFormat::plain) expect_none(scales, weight);
  expect_type(scales, {Type::f32});
  expect_shape(scales, {shape.batches, scale_blocks(shape.n), scale_blocks(shape.k)},
               "[E, ceil(N / 128), ceil(K / 128)]");
  return kScaleBlock;
}

void check_x(Call& call, WeightFormat format, const Problem& problem, int top_k) {
  const Tensor &x = call.tensor("x"), &x_scales = call.tensor("x_scales");
  if (format == WeightFormat::plain) expect_type_of(x, call.tensor("weight"));
  if (format == WeightFormat::int4) expect_type(x, {Type::f16, Type::bf16});
  if (format == WeightFormat::bytes) expect_type(x, {Type::f16, Type::bf16, Type::e4m3});
  if (format == WeightFormat::fp4) expect_type(x, {Type::f16, Type::bf16, Type::u8, Type::e2m1x2});
  const int columns = is_packed_fp4(x) ? problem.k / kFp4PerByte : problem.k;
  if (!x.shape().equals({problem.m, columns}) && !x.shape().equals({problem.m, top_k, columns})) {
    x.label().must_be("of shape ", Dims{problem.m, columns}, " or ", Dims{problem.m, top_k, columns},
                      ", got ", x.shape());
  }
  if (is_float(x.type())) return expect_none(x_scales, x);
  expect_type(expect_given(call, "x_scales", x), {is_packed_fp4(x) ? Type::e4m3 : Type::f32});
  is_packed_fp4(x)
      ? expect_shape(x_scales, x.shape().with_last(problem.k / kFp4PerScale), "[..., K / 16]")
      : expect_shape(x_scales, x.shape().with_last(scale_blocks(problem.k)), "[..., ceil(K / 128)]");
}

// Returns the columns of the result.
int check_fusions(Call& call, WeightFormat format, const Problem& problem, Type out_type) {
  const Tensor &weights = call.tensor("routing_weights"), &residual = call.tensor("residual");
  // A tile of 16 ups must not straddle two blocks of scales.
  const int multiple = format == WeightFormat::bytes && call.tensor("weight_scales") ? 32 : 2;
  if (problem.gated && problem.n % multiple != 0)
    call.label("weight").must_be("of a multiple of ", multiple, " rows when gated, got ", problem.n);
  const int outputs = problem.gated ? problem.n / 2 : problem.n;
  expect_float(weights);
  expect_shape(weights, call.tensor("expert_ids").shape(), "[tokens, top_k]");
  if (weights && (outputs == 0 || outputs % kCombinedMultiple != 0)) {
    call.label("weight").must_be("of a positive multiple of ", kCombinedMultiple,
                                 " outputs with routing_weights, got ", outputs);
  }
  if (residual && !weights) residual.label().must_be("None without routing_weights, got a tensor");
  expect_type(residual, {out_type});
  expect_shape(residual, {problem.m, outputs}, "[tokens, outputs]");
  return outputs;
}

Tensor as_matrix(Tensor& tensor) {
  const int64_t row_stride = flatten_rows(tensor);
  return tensor.view({tensor.shape().without_last().product(), tensor.size(-1)},
                     {row_stride, tensor.stride(-1)});
}

// The values of an FP8 or FP4 x, as contiguous rows of bf16.
Tensor dequantized_x(Call& call, int k) {
  align_rows(call.tensor("x"), kVectorBytes);
  const Tensor x = as_matrix(call.tensor("x")), scales = as_matrix(call.tensor("x_scales"));
  if (is_packed_fp4(x)) {
    return dispatch(call, DECODEOPS_QUALIFY(DECODEOPS_NAMESPACE, "dequantize_fp4"), 2 * x.size(0) * k,
                    {required(x), required(scales), optional({}), optional({})});
  }
  Tensor out = Tensor::allocate(x.shape(), Type::bf16, call.device(), x.label());
  dequantize_bytes({static_cast<int>(x.size(0)), k, strided<const uint8_t, 1>(x), DType::e4m3,
                    strided<const float, 2>(scales), 1, out.data()},
                   call.gpu());
  return out;
}

Weights scale_views(Call& call, Problem& problem, WeightFormat format, int group_size) {
  Tensor &scales = call.tensor("weight_scales"), &zeros = call.tensor("zeros");
  align_constant(problem, scales, format == WeightFormat::fp4 ? kFp4ScaleAlignment : 1);
  align_constant(problem, zeros, 1);
  return {format, DType::e4m3, rows<2>(scales), strided<const int8_t, 2>(zeros), group_size};
}

Indices dense_ids(Call& call, Problem& problem) {
  Tensor& ids = call.tensor("expert_ids");
  const auto steps_by = [&](int dim, int64_t step) { return ids.size(dim) == 1 || ids.stride(dim) == step; };
  if (!steps_by(1, 1) || !steps_by(0, ids.size(1))) {
    Tensor copy = Tensor::allocate(ids.shape(), ids.type(), call.device(), ids.label());
    copy.copy_from(ids);
    ids = std::move(copy);
    problem.constant_weights = false;
  }
  return {ids.data(), ids.type() == Type::i64};
}

void set_operands(Call& call, Problem& problem) {
  Tensor& x = call.tensor("x");
  if (is_float(x.type())) {
    align_rows(x, kVectorBytes);
    problem.x = {x.data(), {x.stride(0), x.rank() == 3 ? x.stride(1) : 0}, dtype_of(x)};
  } else {
    const int64_t rows_per_token = x.rank() == 3 ? x.size(1) : 1;
    x = dequantized_x(call, problem.k);
    problem.x = {x.data(), {rows_per_token * problem.k, rows_per_token > 1 ? problem.k : 0}, DType::bf16};
  }
  problem.weight = row_starts(call.tensor("weight"));
  problem.alpha = per_row(call.tensor("alpha"));
}

void multiply_sorted(Call& call, const Problem& problem, const Routing& routing, const Weights& weights) {
  const auto integer = [](int64_t value) { return torch::stable::detail::from(value); };
  const Tensor& ids = call.tensor("expert_ids");
  const auto [offsets, pairs, places, experts] =
      dispatch<4>(call, DECODEOPS_QUALIFY(DECODEOPS_NAMESPACE, "moe_align"), 3 * 4 * ids.elements(),
                  {required(ids), integer(problem.batches), integer(routing.first_expert), integer(1)});
  const auto ints = [](const Tensor& tensor) { return static_cast<const int*>(tensor.data()); };
  many_rows(problem, routing, {ints(offsets), ints(pairs), ints(places)}, weights, call.gpu());
}

void moe_gemv_op(Call& call) {
  const Tensor &ids = call.tensor("expert_ids"), &x = call.tensor("x"),
               &input_scales = call.tensor("input_scales");
  const Tensor &weights = call.tensor("routing_weights"), &residual = call.tensor("residual");
  const WeightFormat format = format_of(call.tensor("weight"));
  const WeightShape shape = check_weight(call.tensor("weight"), format);
  const int group_size = check_scales(call, format, shape);
  check_alpha(call.tensor("alpha"), shape);
  expect_type(input_scales, {Type::f32});
  expect_shape(input_scales, {shape.batches}, "[E]");
  expect_indices(ids);
  expect_rank(ids, 2, "[tokens, top_k]");

  Routing routing;
  routing.top_k = expect_count(ids, "choices", ids.size(1), 1, kMaxChoices);
  routing.first_expert = expect_within(call, "first_expert", 0, kMaxInt);
  Problem problem;
  problem.batches = shape.batches;
  problem.m = expect_count(ids, "tokens", ids.size(0), 0, kMaxPairs / routing.top_k);
  problem.n = shape.n;
  problem.k = shape.k;
  problem.gated = call.flag("gated");
  problem.constant_weights = call.flag("constant_experts");
  problem.batch_invariant = call.flag("batch_invariant");
  check_x(call, format, problem, routing.top_k);
  const Type out_type = expect_float_dtype(call, "out_dtype", is_float(x.type()) ? x.type() : Type::bf16);
  const int outputs = check_fusions(call, format, problem, out_type);
  if (!call.runs_kernels()) return;

  const std::vector<int64_t> out_shape = weights ? std::vector<int64_t>{problem.m, outputs}
                                                 : std::vector<int64_t>{problem.m, routing.top_k, outputs};
  if (problem.m == 0 || outputs == 0) return void(call.output(0, out_shape, out_type));
  set_operands(call, problem);
  routing.ids = dense_ids(call, problem);
  routing.input_scales = strided<const float, 1>(input_scales);
  const Weights scales = scale_views(call, problem, format, group_size);
  const auto write_to = [&](const Tensor& out) { problem.out = {out.data(), {}, dtype_of(out)}; };
  routing.weights = floats(weights);
  problem.residual = floats(residual);
  const ExpertKernel kernel = choose_kernel(problem, routing, scales, call.gpu().device);
  if (kernel == ExpertKernel::lone_token) {
    write_to(call.output(0, out_shape, out_type));
    return lone_token(problem, routing, scales, call.gpu());
  }
  routing.weights = problem.residual = {};  // They are left to moe_combine
  const auto multiply = [&] {
    kernel == ExpertKernel::few_tokens ? few_tokens(problem, routing, scales, call.gpu())
                                       : multiply_sorted(call, problem, routing, scales);
  };
  if (!weights) {
    write_to(call.output(0, out_shape, out_type));
    return multiply();
  }
  const Label label = call.label("a temporary");
  const Tensor products = Tensor::allocate({ids.elements(), outputs}, out_type, call.device(), label);
  const Tensor kept_pairs = Tensor::allocate(ids.shape(), Type::i32, call.device(), label);
  routing.kept_pairs = static_cast<int*>(kept_pairs.data());
  write_to(products);
  multiply();
  call.set_result(
      0, dispatch(call, DECODEOPS_QUALIFY(DECODEOPS_NAMESPACE, "moe_combine"),
                  Dims(out_shape).product() * products.element_bytes(),
                  {required(products), required(weights), optional(kept_pairs), optional(residual)}));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(DECODEOPS_NAMESPACE, m) {
  define<moe_gemv_op>(
      m,
      "moe_gemv(Tensor weight, Tensor x, Tensor expert_ids, Tensor? weight_scales=None, "
      "Tensor? zeros=None, Tensor? alpha=None, *, int? group_size=None, Tensor? x_scales=None, "
      "Tensor? input_scales=None, int first_expert=0, bool gated=False, "
      "Tensor? routing_weights=None, Tensor? residual=None, ScalarType? out_dtype=None, "
      "bool constant_experts=False, bool batch_invariant=False) -> Tensor");
}

}  // namespace decodeops::gemv
