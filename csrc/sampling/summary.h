// The first kernel of `sample` and `renorm_probs`, which reads every row once and summarises it by tiles.
#pragma once

#include "sampling/kernels.h"

namespace decodeops::sampling {

// Four neighbouring tokens, from a multiple of four on. They share one call of the random generator.
constexpr int kQuadSize = 4;

// A tile is the run of tokens that a warp holds at once.
constexpr int kLaneTokens = 16;
constexpr int kTileTokens = 32 * kLaneTokens;
constexpr int kTileGroups = 16;  // Of tokens, whose best values give top-k a floor

struct alignas(16) Summary {
  float best;  // NaN if there is one
  // The next four are worked out only for a draw without top-k. Weights are beside the tile's best token.
  float weight;                         // Of all its tokens, if there is a top-p
  float heavy;                          // Of those that weigh more than the mean
  int16_t finalist;                     // Of its quads, the one that seems to be the fastest in the race
  int16_t runner_up;                    // The upper half of the other quads' greatest rough_speed
  alignas(16) float values[kQuadSize];  // The finalist's, which saves the second kernel a dependent load
};

struct Summaries {
  Summary* tiles = nullptr;      // [rows, per_row]
  float* group_bests = nullptr;  // [rows, per_row, kTileGroups], for the rows that have a top-k
  int per_row = 0;
};

enum class Race { none, of_logits, of_probs };

// Launches the kernel, which writes to the call's scratch memory.
Summaries summarize(const FilterParams& params, Race race, const Gpu& gpu);

}  // namespace decodeops::sampling
