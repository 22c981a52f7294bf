// Parameters and launchers of vertical-and-slash sparse attention.
//
// A request's queries form groups of 64. For each head, a group has a list of blocks, each of 64
// consecutive keys from any offset on, and a list of columns, which are single keys.
#pragma once

#include "attention/kernels.h"

namespace decodeops::attention::sparse {

constexpr int kGroupQueries = 64;
constexpr int kBlockKeys = 64;
constexpr int kMaxHeadSize = 128;
constexpr int kMaxRequests = 65535;  // A grid's outer dimension
constexpr int kMaxListWidth = 1 << 24;

// int32 or int64 of three dimensions, with or without a dense fourth.
struct IndexTensor {
  Indices entries;
  int64_t stride[3] = {};

  constexpr int64_t offset(int request, int head, int group = 0) const {
    return request * stride[0] + head * stride[1] + group * stride[2];
  }
};

struct IndicesParams {
  int requests = 0, heads = 0, groups = 0;
  int max_q_len = 0;
  int vertical_width = 0, slash_width = 0;
  bool causal = true;

  IndexTensor verticals, slashes;         // [requests, heads, width]
  Indices q_lens, kv_lens;                // [requests]
  Indices vertical_counts, slash_counts;  // [heads], or null for the whole width

  // Contiguous
  int *block_count = nullptr, *column_count = nullptr;  // [requests, heads, groups]
  int* block_offset = nullptr;                          // [requests, heads, groups, slash_width]
  int* column_index = nullptr;                          // [requests, heads, groups, vertical_width]
};

void vertical_slash_indices(const IndicesParams& params, const Gpu& gpu);

struct List {
  IndexTensor counts;   // [requests, heads, groups]
  IndexTensor entries;  // [requests, heads, groups, width]
  int width = 0;
};

struct AttentionParams {
  int requests = 0, groups = 0;
  int q_heads = 0, kv_heads = 0, head_size = 0;
  int q_tokens = 0, kv_tokens = 0;  // Of each request, or with the indptrs of all together
  float sm_scale = 1;
  float soft_cap = 0;  // 0 for none
  bool causal = true;
  bool lse_base2 = false;

  // With the indptrs, the requests' stride is 0.
  Rows<3> q, k, v, out;         // [requests, tokens, heads, head_size], with rows aligned to 16 bytes
  Strided<float, 3> lse;        // [requests, tokens, heads], or null
  Indices q_indptr, kv_indptr;  // [requests + 1], or both null
  List blocks, columns;
  Floats alibi_slopes;  // [heads], for each request
  int64_t alibi_request_stride = 0;
};

void sparse_attention(const AttentionParams& params, const Gpu& gpu);

}  // namespace decodeops::attention::sparse
