// Parameters and launchers of the ops that prepare sparse latent attention. Launchers are never called with
// an empty output.
#pragma once

#include "core/gpu.h"
#include "core/latent_rows.h"
#include "core/token_table.h"

namespace decodeops::indexer {

constexpr int kMaxIndexerHeads = 64;

struct LogitsParams {
  Strided<float, 2> logits;         // [tokens, keys]
  Rows<2> q;                        // e4m3 [tokens, heads, 128]; rows 16-byte aligned
  Strided<const float, 2> weights;  // [tokens, heads]
  Strided<const char, 1> cache;     // Where each page starts, on a 16-byte boundary
  TokenTable table;
  int columns = 0;  // Of the logits. A token with a bad length fills them all with NaN
  int heads = 0;
  int page_count = 0;
};

void indexer_logits(const LogitsParams& params, const Gpu& gpu);

struct AppendParams {
  Rows<1> x, rope;  // [tokens, size] and, optional, [tokens, 64]; rows 16-byte aligned
  Indices slots;
  // Where each part of a slot goes, [pages, page_size]. Without scales, x is stored in bf16.
  Strided<char, 2> values, scales, ropes;
  int tokens = 0;
  int size = 0;
  int page_count = 0;
  int page_size = 0;
  bool power_of_two = false;
};

void append_latent(const AppendParams& params, const Gpu& gpu);

}  // namespace decodeops::indexer
