// Schema, checks and allocation of prompt lookup.
#include "binding/checks.h"
#include "binding/registry.h"
#include "binding/to_views.h"
#include "speculative/kernels.h"

namespace decodeops::speculative {
namespace {

using namespace binding;

constexpr int kMaxTokens = 1 << 30;

void find_candidate_draft_op(Call& call) {
  Tensor& history = call.tensor("history");
  Tensor& seq_lens = call.tensor("seq_lens");
  expect_indices(history);
  expect_rank(history, 2, "[batch, max_length]");
  DraftParams params;
  params.rows = expect_count(history, "rows", history.size(0), 0, kMaxInt);
  params.max_length = expect_count(history, "columns", history.size(1), 0, kMaxTokens);
  expect_indices(seq_lens);
  expect_shape(seq_lens, {params.rows}, "[batch]");
  params.ngram = expect_within(call, "ngram", 1, kMaxTokens);
  params.max_draft = expect_within(call, "max_draft", 0, kMaxTokens);
  if (!call.runs_kernels()) return;

  const Tensor& drafts = call.output(0, {params.rows, params.max_draft}, Type::i32);
  if (drafts.elements() == 0) return;
  params.history = index_rows(history);
  params.seq_lens = indices(seq_lens);
  params.drafts = static_cast<int32_t*>(drafts.data());
  find_candidate_draft(params, call.gpu());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(DECODEOPS_NAMESPACE, m) {
  define<find_candidate_draft_op>(
      m, "find_candidate_draft(Tensor history, Tensor seq_lens, int ngram=3, int max_draft=5) -> Tensor");
}

}  // namespace decodeops::speculative
