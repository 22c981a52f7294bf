// Schemas, checks and allocation of the moe family.
#include <algorithm>

#include "binding/checks.h"
#include "binding/registry.h"
#include "binding/to_views.h"
#include "moe/kernels.h"

namespace decodeops::moe {
namespace {

using namespace binding;

constexpr int kMaxColumns = 1 << 20;
constexpr int kMaxAlignedPairs = 1 << 20;
constexpr int kMaxBlockSize = 1024;
constexpr int kMaxFirstExpert = 1 << 30;

int* int_output(Call& call, size_t result, Dims shape) {
  return static_cast<int*>(call.output(result, shape, Type::i32).data());
}

void check_groups(const Call& call, RouteParams& params) {
  params.groups = expect_within(call, "groups", 1, kMaxGroups);
  if ((params.groups & (params.groups - 1)) != 0 || params.experts % params.groups != 0) {
    call.label("groups").must_be("a power of two that divides the ", params.experts, " experts, got ",
                                 params.groups);
  }
  params.top_groups = expect_within(call, "top_groups", 1, params.groups);
}

void moe_route_op(Call& call) {
  Tensor& logits = call.tensor("logits");
  Tensor& bias = call.tensor("bias");
  RouteParams params;

  expect_float(logits);
  expect_rank(logits, 2, "[tokens, experts]");
  params.tokens = expect_count(logits, "tokens", logits.size(0), 0, kMaxInt);
  params.experts = expect_count(logits, "experts", logits.size(1), 1, kMaxExperts);
  expect_float(bias);
  expect_shape(bias, {params.experts}, "[experts]");
  check_groups(call, params);
  const int eligible = params.experts / params.groups * params.top_groups;
  params.top_k = expect_within(call, "top_k", 1, std::min(eligible, kMaxChoices));
  params.shared_experts = expect_within(call, "shared_experts", 0, kMaxChoices - params.top_k);
  params.scale = expect_non_negative(call, "scale");
  if (!call.runs_kernels()) return;

  const int choices = params.top_k + params.shared_experts;
  params.weights = static_cast<float*>(call.output(0, {params.tokens, choices}, Type::f32).data());
  params.ids = int_output(call, 1, {params.tokens, choices});
  if (params.tokens == 0) return;
  params.logits = aligned_rows<1>(logits, 1);
  align_rows(bias, 1);
  params.bias = floats(bias);
  params.sigmoid = call.flag("sigmoid");
  params.renormalize = call.flag("renormalize");
  moe_route(params, call.gpu());
}

void moe_align_op(Call& call) {
  Tensor& ids = call.tensor("expert_ids");
  AlignParams params;

  expect_indices(ids);
  expect_rank(ids, 2, "[tokens, top_k]");
  params.top_k = expect_count(ids, "choices", ids.size(1), 1, kMaxChoices);
  params.tokens = expect_count(ids, "tokens", ids.size(0), 0, kMaxAlignedPairs / params.top_k);
  params.experts = expect_within(call, "num_experts", 1, kMaxExperts);
  params.first_expert = expect_within(call, "first_expert", 0, kMaxFirstExpert);
  params.block_size = expect_within(call, "block_size", 1, kMaxBlockSize);
  if (!call.runs_kernels()) return;

  // The most that any routing needs: a block holds at least one pair, and each expert pads only its last.
  const int pairs = params.tokens * params.top_k;
  params.blocks = std::min(pairs, (pairs + params.experts * (params.block_size - 1)) / params.block_size);
  params.offsets = int_output(call, 0, {params.experts + 1});
  params.pairs = int_output(call, 1, {params.blocks * params.block_size});
  params.rows = int_output(call, 2, {params.tokens, params.top_k});
  params.block_experts = int_output(call, 3, {params.blocks});
  params.ids = index_rows(ids);
  moe_align(params, call.gpu());
}

void moe_permute_op(Call& call) {
  Tensor& x = call.tensor("x");
  Tensor& pairs = call.tensor("pairs");
  PermuteParams params;

  params.top_k = expect_within(call, "top_k", 1, kMaxChoices);
  expect_type(x, {Type::f16, Type::bf16, Type::f32, Type::e4m3, Type::e5m2, Type::i8, Type::u8});
  expect_rank(x, 2, "[tokens, H]");
  params.tokens = expect_count(x, "tokens", x.size(0), 0, kMaxInt / params.top_k);
  const int columns = expect_count(x, "columns", x.size(1), 1, kMaxColumns);
  expect_indices(pairs);
  expect_rank(pairs, 1, "[rows]");
  params.rows = expect_count(pairs, "rows", pairs.size(0), 0, kMaxInt);
  if (!call.runs_kernels()) return;

  params.out = static_cast<char*>(call.output(0, {params.rows, columns}, x.type()).data());
  if (params.rows == 0) return;
  align_rows(x, 1);
  params.x = {static_cast<const char*>(x.data()), {x.stride(0) * x.element_bytes()}};
  params.row_bytes = static_cast<int>(columns * x.element_bytes());
  params.pairs = indices(pairs);
  moe_permute(params, call.gpu());
}

void moe_combine_op(Call& call) {
  Tensor& y = call.tensor("y");
  Tensor& weights = call.tensor("routing_weights");
  Tensor& sorted_rows = call.tensor("rows");
  Tensor& residual = call.tensor("residual");
  CombineParams params;

  expect_float(y);
  expect_rank(y, 2, "[rows, H]");
  params.y_rows = expect_count(y, "rows", y.size(0), 0, kMaxInt);
  params.columns = expect_count(y, "columns", y.size(1), 1, kMaxColumns);
  if (params.columns % 8 != 0)
    y.label().must_be("of shape [rows, H] with H a multiple of 8, got ", y.shape());
  expect_float(weights);
  expect_rank(weights, 2, "[tokens, top_k]");
  params.top_k = expect_count(weights, "choices", weights.size(1), 1, kMaxChoices);
  params.tokens = expect_count(weights, "tokens", weights.size(0), 0, kMaxInt / params.top_k);
  expect_indices(sorted_rows);
  expect_shape(sorted_rows, weights.shape(), "[tokens, top_k]");
  if (!sorted_rows) expect_shape(y, {params.tokens * params.top_k, params.columns}, "[tokens * top_k, H]");
  expect_type_of(residual, y);
  expect_shape(residual, {params.tokens, params.columns}, "[tokens, H]");
  if (!call.runs_kernels()) return;

  params.out = rows<1>(call.output(0, {params.tokens, params.columns}, y.type()));
  if (params.tokens == 0) return;
  params.y = aligned_rows<1>(y, kVectorBytes);
  params.weights = aligned_rows<1>(weights, 1);
  params.rows = index_rows(sorted_rows);
  params.residual = aligned_rows<1>(residual, kVectorBytes);
  moe_combine(params, call.gpu());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(DECODEOPS_NAMESPACE, m) {
  define<moe_route_op>(m,
                       "moe_route(Tensor logits, int top_k, Tensor? bias=None, *, bool sigmoid=False, "
                       "bool renormalize=False, int groups=1, int top_groups=1, int shared_experts=0, "
                       "float scale=1.0) -> (Tensor, Tensor)");
  define<moe_align_op>(
      m,
      "moe_align(Tensor expert_ids, int num_experts, *, int first_expert=0, int block_size=1) "
      "-> (Tensor, Tensor, Tensor, Tensor)");
  define<moe_permute_op>(m, "moe_permute(Tensor x, Tensor pairs, int top_k) -> Tensor");
  define<moe_combine_op>(
      m, "moe_combine(Tensor y, Tensor routing_weights, Tensor? rows=None, Tensor? residual=None) -> Tensor");
}

}  // namespace decodeops::moe
