// The checks and the view of a TokenTable.
#pragma once

#include <algorithm>

#include "binding/checks.h"
#include "binding/to_views.h"
#include "core/token_table.h"

namespace decodeops::binding {

constexpr int kMaxTableTokens = 1 << 16, kMaxTableLength = 1 << 24;

// Of the arguments logits, seq_lens and block_table.
inline TokenTable check_token_table(Call& call, int page_size) {
  const Tensor& logits = call.tensor("logits");
  Tensor &lengths = call.tensor("seq_lens"), &pages = call.tensor("block_table");
  expect_rank(logits, 2, "[tokens, keys]");
  TokenTable table;
  table.tokens = expect_count(logits, "rows", logits.size(0), 0, kMaxTableTokens);
  table.max_length = expect_count(logits, "columns", logits.size(1), 0, kMaxTableLength);
  table.page_size = page_size;
  expect_indices(lengths);
  expect_shape(lengths, {table.tokens}, "[tokens]");
  expect_indices(pages);
  expect_rank(pages, 2, "[requests, max_pages]");
  if (pages && table.tokens > 0) {
    if (pages.size(0) == 0 || table.tokens % pages.size(0) != 0)
      pages.label().must_be("of a number of rows that divides the ", table.tokens, " tokens, got ",
                            pages.shape());
    table.request_tokens = static_cast<int>(table.tokens / pages.size(0));
    const int64_t width = std::min<int64_t>(pages.size(1), kMaxTableLength);
    table.max_length = static_cast<int>(std::min<int64_t>(table.max_length, width * page_size));
  }
  if (call.runs_kernels()) table.lengths = indices(lengths), table.pages = index_rows(pages);
  return table;
}

}  // namespace decodeops::binding
