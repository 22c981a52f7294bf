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

enum class ExpertFormat { plain, fp8, int4, fp4 };

struct ExpertScales {
  ExpertFormat format = ExpertFormat::plain;
  // [L, N, groups], or for FP8 [L, N / 128, groups] and optional. Rows are dense, and FP4's 4-byte aligned.
  Rows<2> scales;
  Strided<const int8_t, 2> zeros;  // Of INT4, shaped as `scales`; optional
  int group_size = 0;
};

// x is fp16 or bf16.
void moe_gemv(const Problem& problem, const Routing& routing, const ExpertScales& scales, const Gpu& gpu);

// The same for M = 1, in another order of sums. Returns false, having launched nothing, if it cannot.
bool moe_gemv_lone_token(const Problem& problem, const Routing& routing, const ExpertScales& scales,
                         const Gpu& gpu);

}  // namespace decodeops::gemv
