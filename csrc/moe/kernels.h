// Parameters and launchers of the moe family. A pair is one token's choice of one expert, and is numbered
// token * top_k + choice. But for moe_align, launchers are never called with an empty output.
#pragma once

#include "core/gpu.h"
#include "core/views.h"

namespace decodeops::moe {

constexpr int kMaxExperts = 1024;  // A thread to each in moe_align
constexpr int kMaxChoices = 32;    // A lane to each
constexpr int kMaxGroups = 32;     // At least a lane to each

struct RouteParams {
  Rows<1> logits;            // [tokens, experts]
  Floats bias;               // [experts], dense; optional
  float* weights = nullptr;  // Contiguous [tokens, top_k + shared_experts]
  int* ids = nullptr;        // The same
  int tokens = 0;
  int experts = 0;
  int top_k = 0;
  int shared_experts = 0;
  int groups = 1;  // A power of two that divides `experts`
  int top_groups = 1;
  float scale = 1;
  bool sigmoid = false;
  bool renormalize = false;
};

// The results are contiguous.
struct AlignParams {
  IndexRows ids;                 // [tokens, top_k]
  int* offsets = nullptr;        // [experts + 1]
  int* pairs = nullptr;          // [blocks * block_size]
  int* rows = nullptr;           // [tokens, top_k]
  int* block_experts = nullptr;  // [blocks]
  int tokens = 0;
  int top_k = 0;
  int first_expert = 0;
  int experts = 0;
  int block_size = 1;
  int blocks = 0;
};

struct PermuteParams {
  Strided<const char, 1> x;  // Where each token's row starts
  Indices pairs;             // [rows]
  char* out = nullptr;       // Contiguous [rows, row_bytes]
  int tokens = 0;
  int top_k = 0;
  int rows = 0;
  int row_bytes = 0;
};

// `columns` is a multiple of 8, and the rows of y, residual and out are 16-byte aligned and of one dtype.
struct CombineParams {
  Rows<1> y;         // [y_rows, columns]
  Rows<1> weights;   // [tokens, top_k]
  IndexRows rows;    // [tokens, top_k]; optional
  Rows<1> residual;  // [tokens, columns]; optional
  Rows<1> out;       // [tokens, columns]
  int tokens = 0;
  int top_k = 0;
  int y_rows = 0;
  int columns = 0;
};

void moe_route(const RouteParams& params, const Gpu& gpu);
void moe_align(const AlignParams& params, const Gpu& gpu);
void moe_permute(const PermuteParams& params, const Gpu& gpu);
void moe_combine(const CombineParams& params, const Gpu& gpu);

}  // namespace decodeops::moe
