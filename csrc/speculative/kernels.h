// Parameters and launchers of the speculative family. Launchers are never called with an empty output.
#pragma once

#include "core/gpu.h"
#include "core/views.h"

namespace decodeops::speculative {

struct DraftParams {
  IndexRows history;          // [rows, max_length]
  Indices seq_lens;           // [rows]
  int32_t* drafts = nullptr;  // Contiguous [rows, max_draft]
  int rows = 0;
  int max_length = 0;
  int ngram = 0;
  int max_draft = 0;
};

void find_candidate_draft(const DraftParams& params, const Gpu& gpu);

constexpr int kMaxNodes = 512;           // A tree is a block's, and a node a thread's
constexpr int kMaxVocabulary = 1 << 22;  // Sums of fixed-point probabilities must fit 63 bits

enum class MaskLayout : uint8_t {
  tree,    // A byte for each pair of a request's nodes
  packed,  // A bit for each pair
  full,    // As `tree`, with a byte for each token of the prefix at the start of each row
};

struct BuildParams {
  IndexRows parent_list;     // [trees, groups]
  IndexRows selected_index;  // [trees, nodes - 1]
  Indices seq_lens;          // [trees]
  uint8_t* mask = nullptr;   // Contiguous, and aligned to 16 bytes
  int64_t mask_bytes = 0;
  int64_t* positions = nullptr;  // This and the next three are contiguous [trees, nodes]
  int64_t* retrieve_index = nullptr;
  int64_t* next_token = nullptr;
  int64_t* next_sibling = nullptr;
  int trees = 0;  // May be 0 if the mask is not empty
  int nodes = 0;
  int groups = 0;
  int top_k = 0;
  int mask_columns = 0;  // The bytes that stand for the tree in a row of the mask
  MaskLayout layout = MaskLayout::tree;
};

void build_tree(const BuildParams& params, const Gpu& gpu);

struct VerifyParams {
  IndexRows candidates, next_token, next_sibling;  // [trees, nodes]
  int32_t* predicts = nullptr;                     // Contiguous [trees, nodes]
  int32_t* accept_index = nullptr;                 // Contiguous [trees, depth + 1]
  int32_t* accept_count = nullptr;                 // [trees]
  int trees = 0;
  int nodes = 0;
  int depth = 0;
};

struct GreedyParams : VerifyParams {
  IndexRows target_tokens;  // [trees, nodes]
};

struct SamplingParams : VerifyParams {
  Strided<const float, 2> target_probs;  // [trees, nodes], each the start of a dense row
  Indices seeds, offsets;                // [trees]
  int vocabulary = 0;
  float threshold_single = 1;
  float threshold_acc = 1;
};

void verify_tree_greedy(const GreedyParams& params, const Gpu& gpu);
void verify_tree_sampling(const SamplingParams& params, const Gpu& gpu);

struct PackbitsParams {
  const uint8_t* x = nullptr;
  uint8_t* out = nullptr;
  Indices x_indptr, out_indptr;  // [segments + 1]
  int64_t x_size = 0;
  int64_t out_size = 0;
  int segments = 0;
};

void segment_packbits(const PackbitsParams& params, const Gpu& gpu);

}  // namespace decodeops::speculative
