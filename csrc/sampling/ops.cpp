// Schemas, checks and allocation of the sampling family.
#include <algorithm>

#include "binding/checks.h"
#include "binding/in_place.h"
#include "binding/registry.h"
#include "binding/to_views.h"
#include "binding/token_table.h"
#include "sampling/kernels.h"

namespace decodeops::sampling {
namespace {

using namespace binding;

void argmax_op(Call& call) {
  Tensor& logits = call.tensor("logits");
  expect_float(logits);
  ArgmaxParams params;
  params.rows = expect_rows(logits, "[..., vocabulary]");
  params.columns = expect_count(logits, "columns", logits.size(-1), 1, kMaxInt);
  if (!call.runs_kernels()) return;

  const Tensor& out = call.output(0, logits.shape().without_last(), Type::i32);
  if (out.elements() == 0) return;
  params.logits = flat_rows(logits, 1);
  params.out = static_cast<int32_t*>(out.data());
  argmax(params, call.gpu());
}

void expect_vocabulary(const Tensor& values) {
  expect_float(values);
  expect_rank(values, 2, "[rows, vocabulary]");
  expect_count(values, "rows", values.size(0), 0, kMaxInt);
  expect_count(values, "columns", values.size(1), 1, kMaxVocabulary);
}

void expect_per_row(const Tensor& setting, const Tensor& values) {
  if (!setting || (setting.rank() <= 1 && setting.elements() == 1)) return;
  expect_shape(setting, {values.size(0)}, "[], [1] or [rows]");
}

void check_floats(const Tensor& setting, const Tensor& values) {
  expect_float(setting);
  expect_per_row(setting, values);
}

void check_filters(Call& call, const Tensor& values) {
  expect_vocabulary(values);
  expect_indices(call.tensor("top_k"));
  expect_per_row(call.tensor("top_k"), values);
  check_floats(call.tensor("top_p"), values);
  check_floats(call.tensor("min_p"), values);
}

Integers integers(const Tensor& setting) {
  return {{setting.data(), setting.type() != Type::i32}, broadcast_stride(setting, -1)};
}

FilterParams filter_params(Call& call, Tensor& values) {
  FilterParams params;
  params.values = aligned_rows<1>(values, 1);
  params.top_k = integers(call.tensor("top_k"));
  params.top_p = floats(call.tensor("top_p"));
  params.min_p = floats(call.tensor("min_p"));
  params.rows = static_cast<int>(values.size(0));
  params.columns = static_cast<int>(values.size(1));
  return params;
}

void sample_op(Call& call) {
  Tensor& logits = call.tensor("logits");
  check_filters(call, logits);
  for (const char* name : {"seeds", "offsets"}) {
    expect_random_bits(call.tensor(name));
    expect_per_row(call.tensor(name), logits);
  }
  check_floats(call.tensor("temperature"), logits);
  if (!call.runs_kernels()) return;

  const Tensor& out = call.output(0, {logits.size(0)}, Type::i32);
  if (out.elements() == 0) return;
  FilterParams params = filter_params(call, logits);
  params.seeds = integers(call.tensor("seeds"));
  params.offsets = integers(call.tensor("offsets"));
  params.temperature = floats(call.tensor("temperature"));
  sample({params, call.flag("from_probs"), static_cast<int32_t*>(out.data())}, call.gpu());
}

void renorm_probs_op(Call& call) {
  Tensor& probs = call.tensor("probs");
  check_filters(call, probs);
  if (!call.runs_kernels()) return;

  const Tensor& out = call.output(0, probs.shape(), probs.type());
  if (out.elements() == 0) return;
  renorm_probs({filter_params(call, probs), rows<1>(out)}, call.gpu());
}

void topk_indices_op(Call& call) {
  Tensor& logits = call.tensor("logits");
  expect_float(logits);
  const int page_size = expect_within(call, "page_size", kPageSizeStep, kMaxTableLength);
  if (page_size % kPageSizeStep != 0) call.label("page_size").must_be("a multiple of 16, got ", page_size);
  TopkParams params;
  params.table = check_token_table(call, page_size);
  params.k = expect_within(call, "k", 1, kMaxTableLength);
  if (!call.runs_kernels()) return;

  const Tensor& out = call.output(0, {params.table.tokens, params.k}, Type::i32);
  if (out.elements() == 0) return;
  params.logits = aligned_rows<1>(logits, 1);
  params.out = static_cast<int32_t*>(out.data());
  topk_indices(params, call.gpu());
}

void apply_token_bitmask_op(Call& call) {
  const Tensor& logits = call.tensor("logits");
  const Tensor& bitmask = call.tensor("bitmask");
  Tensor& chosen = call.tensor("indices");
  expect_vocabulary(logits);
  expect_type(bitmask, {Type::i32});
  expect_rank(bitmask, 2, "[rows, words]");
  expect_count(bitmask, "words", bitmask.size(1), 1, kMaxInt);
  if (!chosen) expect_shape(bitmask, {logits.size(0), bitmask.size(1)}, "[rows, words]");
  expect_indices(chosen);
  expect_rank(chosen, 1, "[masked rows]");
  BitmaskParams params;
  params.rows = static_cast<int>(std::min(logits.size(0), bitmask.size(0)));
  params.columns = static_cast<int>(std::min(logits.size(1), 32 * bitmask.size(1)));
  params.masked_rows = chosen ? expect_count(chosen, "rows", chosen.size(0), 0, kMaxInt) : params.rows;
  if (!call.runs_kernels()) return;

  if (params.rows == 0 || params.masked_rows == 0) return;
  Tensor working = working_view(logits);
  params.logits = aligned_rows<1>(working, 1);
  params.bitmask = strided<const uint32_t, 2>(bitmask);
  params.indices = indices(chosen);
  apply_token_bitmask(params, call.gpu());
  write_back(logits, working);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(DECODEOPS_NAMESPACE, m) {
  define<argmax_op>(m, "argmax(Tensor logits) -> Tensor");
  define<sample_op>(
      m,
      "sample(Tensor logits, Tensor seeds, Tensor offsets, *, Tensor? temperature=None, "
      "Tensor? top_k=None, Tensor? top_p=None, Tensor? min_p=None, bool from_probs=False) -> Tensor");
  define<renorm_probs_op>(
      m,
      "renorm_probs(Tensor probs, *, Tensor? top_k=None, Tensor? top_p=None, Tensor? min_p=None) -> Tensor");
  define<topk_indices_op>(m,
                          "topk_indices(Tensor logits, int k, Tensor? seq_lens=None, *, "
                          "Tensor? block_table=None, int page_size=64) -> Tensor");
  define<apply_token_bitmask_op>(
      m, "apply_token_bitmask(Tensor(a!) logits, Tensor bitmask, Tensor? indices=None) -> ()");
}

}  // namespace decodeops::sampling
