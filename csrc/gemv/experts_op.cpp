// Schema, checks and allocation of moe_gemv.
#include <string>
#include <vector>

#include "binding/checks.h"
#include "binding/other_ops.h"
#include "binding/registry.h"
#include "gemv/args.h"

namespace decodeops::gemv {
namespace {

using namespace binding;

constexpr int kMaxExpertRows = 1 << 18, kMaxPairs = 1 << 24, kMaxChoices = 32;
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
    const int group_size = check_groups(call, weight, scales, shape);
    expect_type(zeros, {Type::i8});
    expect_shape(zeros, scales.shape(), "[E, N, groups]");
    return group_size;
  }
  expect_none(zeros, weight);
  if (const auto size = call.integer("group_size"))
    call.label("group_size").must_be("None when weight is ", weight.type(), ", got ", *size);
  if (format == WeightFormat::fp4)
    return check_fp4_scales(weight, expect_given(call, "weight_scales", weight), shape);
  if (format == WeightFormat::plain) expect_none(scales, weight);
  expect_scale_type(scales);
  expect_shape(scales, {shape.batches, scale_blocks(shape.n), scale_blocks(shape.k)},
               "[E, ceil(N / 128), ceil(K / 128)]");
  return kScaleBlock;
}

void check_x(Call& call, WeightFormat format, Problem& problem) {
  const int top_k = problem.routing.top_k;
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
  check_quantize_x(call, problem);
  if (!is_packed_fp4(x)) return check_x_scales(call, problem, true);
  expect_type(expect_given(call, "x_scales", x), {Type::e4m3});
  expect_shape(x_scales, x.shape().with_last(problem.k / kFp4PerScale), "[..., K / 16]");
}

// Returns the columns of the result.
int check_outputs(Call& call, Problem& problem, Type out_type) {
  const Tensor &weights = call.tensor("routing_weights"), &residual = call.tensor("residual");
  expect_float(call.tensor("bias"));
  expect_shape(call.tensor("bias"), {problem.batches, problem.n}, "[E, N]");
  const int outputs = check_fusions(call, problem, true);
  if (call.tensor("weight").type() == Type::e4m3 && call.tensor("weight_scales"))
    check_stacked_blocks(call, problem);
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

Weights set_weights(Call& call, Problem& problem, WeightFormat format, int group_size) {
  Tensor &scales = call.tensor("weight_scales"), &zeros = call.tensor("zeros");
  problem.weight = row_starts(call.tensor("weight"));
  problem.epilogue.alpha = float_rows(call.tensor("alpha"));
  if (format == WeightFormat::bytes) {
    problem.block_scales = block_scales(scales);
    return {format, DType::e4m3, {}, {}, 0};
  }
  align_constant(problem, scales, format == WeightFormat::fp4 ? fp4_scale_alignment(group_size) : 1);
  align_constant(problem, zeros, 1);
  return {format, {}, rows<2>(scales), strided<const int8_t, 2>(zeros), group_size};
}

void set_routing(Call& call, Problem& problem) {
  Tensor& ids = call.tensor("expert_ids");
  const auto steps_by = [&](int dim, int64_t step) { return ids.size(dim) == 1 || ids.stride(dim) == step; };
  if (!steps_by(1, 1) || !steps_by(0, ids.size(1))) {
    make_dense(ids);
    problem.constant_weights = false;
  }
  problem.routing.ids = {ids.data(), ids.type() == Type::i64};
  problem.routing.input_scales = strided<const float, 1>(call.tensor("input_scales"));
  problem.routing.weights = float_rows(call.tensor("routing_weights"));
}

void set_x(Call& call, Problem& problem) {
  Tensor &x = call.tensor("x"), &scales = call.tensor("x_scales");
  problem.routing.has_x_for_each_pair = x.rank() == 3;
  const Rows<1> x_rows = flat_rows(x, kVectorBytes);
  problem.x = {x_rows.data, {0, x_rows.stride[0]}, x_rows.dtype};
  if (!is_packed_fp4(x)) return set_x_scales(call, problem);
  const int64_t row_stride = flatten_rows(scales);
  problem.prologue.fp4_scales = {static_cast<const uint8_t*>(scales.data()),
                                 {0, row_stride, scales.stride(-1)}};
}

// Where the kernel does not add up a token's results, moe_combine does, and takes the residual too.
void run(Call& call, Problem problem, const Weights& weights, Dims out_shape, Type out_type) {
  const Gpu gpu = call.gpu();
  problem.epilogue.out.dtype = out_type == Type::f32   ? DType::f32
                               : out_type == Type::f16 ? DType::f16
                                                       : DType::bf16;
  const Route route = choose_route(problem, weights, false, gpu.device);
  const auto write_to = [&](const Tensor& out) {
    problem.epilogue.out = {out.data(), {0, out.size(-1)}, dtype_of(out)};
    multiply(problem, weights, route, gpu);
  };
  const Tensor& routing_weights = call.tensor("routing_weights");
  if (!routing_weights || route.combines) return write_to(call.output(0, out_shape, out_type));

  const Label label = call.label("a temporary");
  const Tensor products =
      Tensor::allocate({problem.pairs(), out_shape.back()}, out_type, call.device(), label);
  const Tensor kept_pairs = Tensor::allocate(routing_weights.shape(), Type::i32, call.device(), label);
  problem.routing.kept_pairs = static_cast<int*>(kept_pairs.data());
  problem.routing.weights = {}, problem.epilogue.residual = {};
  write_to(products);
  call.set_result(0, dispatch(call, DECODEOPS_QUALIFY(DECODEOPS_NAMESPACE, "moe_combine"),
                              out_shape.product() * products.element_bytes(),
                              {required(products), required(routing_weights), optional(kept_pairs),
                               optional(call.tensor("residual"))}));
}

void moe_gemv_op(Call& call) {
  const Tensor &ids = call.tensor("expert_ids"), &x = call.tensor("x"),
               &input_scales = call.tensor("input_scales");
  const WeightFormat format = format_of(call.tensor("weight"));
  const WeightShape shape = check_weight(call.tensor("weight"), format);
  const int group_size = check_scales(call, format, shape);
  check_alpha(call.tensor("alpha"), shape);
  expect_type(input_scales, {Type::f32});
  expect_shape(input_scales, {shape.batches}, "[E]");
  expect_indices(ids);
  expect_rank(ids, 2, "[tokens, top_k]");

  Problem problem;
  Routing& routing = problem.routing;
  routing.ids.data = ids.data();
  routing.top_k = expect_count(ids, "choices", ids.size(1), 1, kMaxChoices);
  routing.first_expert = expect_within(call, "first_expert", 0, kMaxInt);
  problem.batches = shape.batches;
  problem.m = expect_count(ids, "tokens", ids.size(0), 0, kMaxPairs / routing.top_k);
  problem.n = shape.n;
  problem.k = shape.k;
  problem.constant_weights = call.flag("constant_experts");
  problem.batch_invariant = call.flag("batch_invariant");
  check_x(call, format, problem);
  const Type out_type = expect_float_dtype(call, "out_dtype", is_float(x.type()) ? x.type() : Type::bf16);
  const int outputs = check_outputs(call, problem, out_type);
  if (!call.runs_kernels()) return;

  const std::vector<int64_t> out_shape = call.tensor("routing_weights")
                                             ? std::vector<int64_t>{problem.m, outputs}
                                             : std::vector<int64_t>{problem.m, routing.top_k, outputs};
  if (problem.m == 0 || outputs == 0) return void(call.output(0, out_shape, out_type));
  set_x(call, problem);
  set_routing(call, problem);
  set_fusions(call, problem);
  const Weights weights = set_weights(call, problem, format, group_size);
  run(call, problem, weights, out_shape, out_type);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(DECODEOPS_NAMESPACE, m) {
  define<moe_gemv_op>(
      m,
      std::string("moe_gemv(Tensor weight, Tensor x, Tensor expert_ids, Tensor? weight_scales=None, "
                  "Tensor? zeros=None, Tensor? alpha=None, Tensor? bias=None, *, int? group_size=None, "
                  "Tensor? x_scales=None, "
                  "Tensor? input_scales=None, str? quantize_x=None, int first_expert=0, Tensor? "
                  "routing_weights=None, "
                  "ScalarType? out_dtype=None, bool constant_experts=False, bool batch_invariant=False, ") +
          kFusionSchema);
}

}  // namespace decodeops::gemv
