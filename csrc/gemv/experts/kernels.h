// Parameters and launchers of moe_gemv. They are never called with an empty output.
#pragma once

#include "gemv/kernels.h"

namespace decodeops::gemv {

constexpr int kMaxExperts = 1024;
constexpr int kMaxExpertRows = 1 << 18;
constexpr int kMaxPairs = 1 << 24;
constexpr int kMaxChoices = 32;

// A pair is a token and one of its choices of expert, numbered token * top_k + choice.
//
// In the Problem that goes with this, L counts the experts and M the tokens. x is [M, top_k, K] and `out` is
// [M, top_k, N]. If it is gated, the first half of an expert's rows are the gates. `constant_weights` covers
// the ids too.
struct Routing {
  Indices ids;  // [pairs]
  int top_k = 0;
  int first_expert = 0;
  Strided<const float, 1> input_scales;  // [L]; optional

  // [top_k]; optional, and only for a lone token. `out` and the residual are then [N], and the choices are
  // added up under these weights.
  Floats weights;

  // [pairs]; optional, and not for a lone token. It gets each pair's number, or -1 if its expert is not here:
  // moe_combine's `rows`. The outputs of such pairs then need not be zeros.
  int* kept_pairs = nullptr;
};

// moe_align's results, without padding.
struct SortedPairs {
  const int* offsets = nullptr;  // [L + 1]
  const int* pairs = nullptr;    // The pair in each place
  const int* places = nullptr;   // The place of each pair, or -1
};

constexpr int kMaxSortedPairs = 1 << 20, kMaxSortedFirstExpert = 1 << 30;

enum class ExpertKernel { lone_token, few_tokens, many_rows };

// The fastest for a problem. x is fp16 or bf16, here and below.
ExpertKernel choose_kernel(const Problem& problem, const Routing& routing, const Weights& weights,
                           const DeviceFacts& device);

// For M = 1. It has an order of sums of its own, and alone takes the routing's weights.
bool fits_lone_token(const Problem& problem, const Routing& routing, const Weights& weights,
                     const DeviceFacts& device);
void lone_token(const Problem& problem, const Routing& routing, const Weights& weights, const Gpu& gpu);

void few_tokens(const Problem& problem, const Routing& routing, const Weights& weights, const Gpu& gpu);
void many_rows(const Problem& problem, const Routing& routing, const SortedPairs& sorted,
               const Weights& weights, const Gpu& gpu);

}  // namespace decodeops::gemv
