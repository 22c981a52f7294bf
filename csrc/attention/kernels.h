// Parameters and launchers of the attention family. Launchers are never called with an empty output.
#pragma once

#include "core/cache_write.h"
#include "core/gpu.h"
#include "core/views.h"

namespace decodeops::attention {

constexpr int kMaxTreeTokens = 128;  // A row of the tree mask is four words
constexpr int kMaxTokens = 1 << 21;
constexpr int kMaxLength = 1 << 30;  // Token positions are ints, with room to round up
constexpr int64_t kMaxLengthTimesRequests = int64_t{1} << 34;  // Positions in the whole batch are ints too
constexpr int kMaxRequests = 1 << 16;                          // Every block scans all the lengths

// Says which cache slots hold each request's tokens. With neither table the cache is dense: request b
// is page b.
struct PageTable {
  Indices pages;           // Flat with `indptr`, else [requests, width]
  Indices indptr;          // [requests + 1]
  Indices starts;          // [requests]: in a dense cache, the slot of each request's first key
  int64_t width = 0;       // Entries in a flat `pages`, or in one row of it; 1 for a dense cache
  int64_t row_stride = 0;  // Between the rows of `pages`
  Indices lengths;         // [requests], in tokens. Without it, every listed page is full
  int page_count = 0;
  int page_size = 0;
};

struct DecodeParams {
  Rows<2> q;              // [tokens, q_heads, head_size]; rows 16-byte aligned
  Rows<2> q_rope;         // Only for latent attention
  Rows<3> k, v;           // [pages, page_size, kv_heads, head_size]; rows aligned to 8 (FP8) or 16 bytes
  Rows<2> out;            // As q
  Strided<float, 2> lse;  // [tokens, q_heads]; optional
  PageTable table;

  int requests = 0;
  int tokens = 0;
  int q_heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  bool is_latent = false;
  // Sparse latent attention's table has slots, as pages of one key, for a cache whose own pages have so many.
  int sparse_page_size = 0;
  bool is_packed = false;  // Its `v` has whole rows, which are PackedLatents or bf16

  Indices q_indptr;  // [requests + 1]. Without it, token b belongs to request b
  int max_q_len = 1;
  Strided<const uint8_t, 2> tree_mask;  // [tokens, max_q_len]

  float sm_scale = 0;
  float soft_cap = 0;                // 0 for none
  int window = kMaxLength;           // Keys that a query sees, itself included
  Floats q_scale, k_scale, v_scale;  // [kv_heads]
  Floats sinks;                      // [q_heads]
  Floats alibi_slopes;               // [q_heads]
  bool lse_base2 = false;
  bool batch_invariant = false;
};

constexpr int kRopeSize = 64;

// Serves flash_decode, gqa_paged_decode and both latent ops. For those, `v` is the latent cache, which
// `q` meets too, and `k` is the rotary cache, which `q_rope` meets. Their rows are 16-byte aligned.
void decode(const DecodeParams& params, const Gpu& gpu);

// Whether decode() takes FP8 queries.
bool multiplies_fp8(const DecodeParams& params, const DeviceFacts& device);

// Attention over a part of the keys.
struct State {
  Rows<2> v;            // [tokens, heads, head_size]; any alignment
  Strided<float, 2> s;  // [tokens, heads]; optional in an output
};

struct MergeParams {
  State first, second;
  int parts = 2;
  int64_t v_part_bytes = 0, s_part_stride = 0;  // From one part to the next, where there are more than two
  State out;                                    // May be the very tensors of an input
  int rows = 0;                                 // Tokens times heads
  int heads = 0;
  int head_size = 0;
  bool lse_base2 = false;
};

// Serves both merge_state and merge_states.
void merge_states(const MergeParams& params, const Gpu& gpu);

void append_kv(const CacheWrite& write, const Gpu& gpu);

}  // namespace decodeops::attention
