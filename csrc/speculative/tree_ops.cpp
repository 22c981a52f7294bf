// Schemas, checks and allocation of the ops that build and verify trees of drafts.
#include "binding/checks.h"
#include "binding/registry.h"
#include "binding/to_views.h"
#include "speculative/kernels.h"

namespace decodeops::speculative {
namespace {

using namespace binding;

constexpr int kMaxTopK = 1 << 30;
constexpr int kMaxTrees = kMaxInt / kMaxNodes;  // So that an int32 can name any node of the batch
constexpr int kMaxTreesInFullMask = 1 << 16;    // Each adds up the lengths before its own

// One of build_tree's results.
struct Result {
  std::vector<int64_t> shape;
  Type type;
  const char* layout;
};

// Also notes the layout in the parameters.
Result expect_mask_options(const Call& call, BuildParams& params) {
  const int64_t rows = int64_t{params.trees} * params.nodes;
  const std::optional<int64_t> full_size = call.integer("full_mask_size");
  params.mask_columns = params.nodes;
  if (call.flag("packed")) {
    if (full_size) call.label("full_mask_size").must_be("None for a packed mask, got ", *full_size);
    params.layout = MaskLayout::packed;
    for (params.mask_columns = 1; 8 * params.mask_columns < params.nodes;) params.mask_columns *= 2;
    return {{rows, params.mask_columns}, Type::u8, "[batch * nodes, bytes]"};
  }
  if (!full_size) return {{rows, params.nodes}, Type::boolean, "[batch * nodes, nodes]"};
  if (*full_size < rows * params.nodes) {
    call.label("full_mask_size")
        .must_be("at least batch * nodes^2 = ", rows * params.nodes, ", got ", *full_size);
  }
  params.layout = MaskLayout::full;
  return {{*full_size}, Type::boolean, "[full_mask_size]"};
}

void build_tree_op(Call& call) {
  Tensor& parent_list = call.tensor("parent_list");
  Tensor& selected_index = call.tensor("selected_index");
  Tensor& seq_lens = call.tensor("seq_lens");
  BuildParams params;
  expect_indices(selected_index);
  expect_rank(selected_index, 2, "[batch, nodes - 1]");
  const int most_trees = call.integer("full_mask_size") ? kMaxTreesInFullMask : kMaxTrees;
  params.trees = expect_count(selected_index, "rows", selected_index.size(0), 0, most_trees);
  params.nodes = 1 + expect_count(selected_index, "columns", selected_index.size(1), 0, kMaxNodes - 1);
  expect_indices(parent_list);
  expect_rank(parent_list, 2, "[batch, groups]");
  params.groups = expect_count(parent_list, "columns", parent_list.size(1), 0, kMaxInt);
  expect_shape(parent_list, {params.trees, params.groups}, "[batch, groups]");
  expect_indices(seq_lens);
  expect_shape(seq_lens, {params.trees}, "[batch]");
  params.top_k = expect_within(call, "top_k", 1, kMaxTopK);

  const Result positions = {{int64_t{params.trees} * params.nodes}, Type::i64, "[batch * nodes]"};
  const Result links = {{params.trees, params.nodes}, Type::i64, "[batch, nodes]"};
  const Result results[] = {expect_mask_options(call, params), positions, links, links, links};
  for (size_t i = 0; i < std::size(results); ++i) {
    expect_type(call.destination(i), {results[i].type});
    expect_shape(call.destination(i), results[i].shape, results[i].layout);
  }
  if (!call.runs_kernels()) return;

  const auto output = [&](size_t i) {
    return call.output(i, results[i].shape, results[i].type, is_dense(call.destination(i))).data();
  };
  params.mask = static_cast<uint8_t*>(output(0));
  params.mask_bytes = Dims(results[0].shape).product();
  params.positions = static_cast<int64_t*>(output(1));
  params.retrieve_index = static_cast<int64_t*>(output(2));
  params.next_token = static_cast<int64_t*>(output(3));
  params.next_sibling = static_cast<int64_t*>(output(4));
  if (params.mask_bytes == 0) return;
  params.parent_list = index_rows(parent_list);
  params.selected_index = index_rows(selected_index);
  params.seq_lens = indices(seq_lens);
  build_tree(params, call.gpu());
}

void expect_index_of_each_node(const Tensor& tensor, const VerifyParams& params) {
  expect_indices(tensor);
  expect_shape(tensor, {params.trees, params.nodes}, "[batch, nodes]");
}

void expect_trees(Call& call, VerifyParams& params) {
  const Tensor& candidates = call.tensor("candidates");
  expect_indices(candidates);
  expect_rank(candidates, 2, "[batch, nodes]");
  params.trees = expect_count(candidates, "rows", candidates.size(0), 0, kMaxTrees);
  params.nodes = expect_count(candidates, "columns", candidates.size(1), 1, kMaxNodes);
  expect_index_of_each_node(call.tensor("next_token"), params);
  expect_index_of_each_node(call.tensor("next_sibling"), params);
  params.depth = expect_within(call, "depth", 0, kMaxNodes - 1);
}

void view_trees_and_verdicts(Call& call, VerifyParams& params) {
  const auto output = [&](size_t i, Dims shape) {
    return static_cast<int32_t*>(call.output(i, shape, Type::i32).data());
  };
  params.predicts = output(0, {int64_t{params.trees} * params.nodes});
  params.accept_index = output(1, {params.trees, params.depth + 1});
  params.accept_count = output(2, {params.trees});
  params.candidates = index_rows(call.tensor("candidates"));
  params.next_token = index_rows(call.tensor("next_token"));
  params.next_sibling = index_rows(call.tensor("next_sibling"));
}

void verify_tree_greedy_op(Call& call) {
  Tensor& target_tokens = call.tensor("target_tokens");
  GreedyParams params;
  expect_trees(call, params);
  expect_index_of_each_node(target_tokens, params);
  if (!call.runs_kernels()) return;

  view_trees_and_verdicts(call, params);
  if (params.trees == 0) return;
  params.target_tokens = index_rows(target_tokens);
  verify_tree_greedy(params, call.gpu());
}

float expect_threshold(const Call& call, std::string_view name) {
  const double value = *call.real(name);
  if (!(value >= 0 && value <= 1)) call.label(name).must_be("from 0 to 1, got ", value);
  return static_cast<float>(value);
}

void verify_tree_sampling_op(Call& call) {
  Tensor& probs = call.tensor("target_probs");
  Tensor& seeds = call.tensor("seeds");
  Tensor& offsets = call.tensor("offsets");
  SamplingParams params;
  expect_trees(call, params);
  expect_type(probs, {Type::f32});
  expect_rank(probs, 3, "[batch, nodes, vocabulary]");
  params.vocabulary = expect_count(probs, "tokens", probs.size(2), 1, kMaxVocabulary);
  expect_shape(probs, {params.trees, params.nodes, params.vocabulary}, "[batch, nodes, vocabulary]");
  for (const Tensor* tensor : {&seeds, &offsets}) {
    expect_random_bits(*tensor);
    expect_shape(*tensor, {params.trees}, "[batch]");
  }
  params.threshold_single = expect_threshold(call, "threshold_single");
  params.threshold_acc = expect_threshold(call, "threshold_acc");
  if (!call.runs_kernels()) return;

  view_trees_and_verdicts(call, params);
  if (params.trees == 0) return;
  align_rows(probs, 1);
  params.target_probs = strided<const float, 2>(probs);
  params.seeds = indices(seeds);
  params.offsets = indices(offsets);
  verify_tree_sampling(params, call.gpu());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(DECODEOPS_NAMESPACE, m) {
  define_with_out_form<build_tree_op>(
      m,
      "build_tree(Tensor parent_list, Tensor selected_index, Tensor seq_lens, int top_k, *, "
      "SymInt? full_mask_size=None, bool packed=False) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
      "Tensor(a!) tree_mask, Tensor(b!) positions, Tensor(c!) retrieve_index, Tensor(d!) next_token, "
      "Tensor(e!) next_sibling");
  define<verify_tree_greedy_op>(
      m,
      "verify_tree_greedy(Tensor candidates, Tensor next_token, Tensor next_sibling, Tensor target_tokens, "
      "int depth) -> (Tensor, Tensor, Tensor)");
  define<verify_tree_sampling_op>(
      m,
      "verify_tree_sampling(Tensor candidates, Tensor next_token, Tensor next_sibling, Tensor target_probs, "
      "Tensor seeds, Tensor offsets, int depth, *, float threshold_single=1.0, float threshold_acc=1.0) -> "
      "(Tensor, Tensor, Tensor)");
}

}  // namespace decodeops::speculative
