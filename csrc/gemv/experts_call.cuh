// What the expert kernel knows of a call.
#pragma once

#include "device/launch_shape.cuh"
#include "gemv/call.cuh"
#include "gemv/experts.h"

namespace decodeops::gemv {

constexpr int kMaxExpertWarps = 8;
constexpr int kMaxExpertColumns = 64;  // Of the B operand, in bands of 8
constexpr int kPairsAtOnce = 4096;     // Each row of the grid sorts so many pairs by itself
constexpr int kPassCost = 8;           // Of a round with one band

// Some rounds of one expert, for some of its pairs.
struct Pass {
  int expert = 0;  // Negative if it is not here
  int first_round = 0, rounds = 0;
  int columns = 0;
};

// How far a block has come with its stretch of the schedule.
struct Progress {
  Pass pass;
  int next_expert = 0;
  int start = 0, end = 0;  // Of the stretch, counted from where `next_expert` begins
  int columns_left = 0, next_pair = 0;
};

// A team of warps makes a tile of 16 outputs. Its members share K, or take the gates and the ups, or take one
// of a lone token's choices each. In a round, each of a block's teams makes one tile.
struct ExpertCall : Call {
  Routing routing;
  Divisor top_k;
  int pairs = 0;
  bool has_factors = false;  // Alpha or input scales
  int outputs = 0;           // N, or half of it if gated

  Divisor members;
  int teams = 0;
  int rounds = 0;  // For all of an expert's outputs

  Divisor pass_columns;  // The most pairs that share one reading of the weights
  int band_cost = 0;     // Of each band after the first
  Divisor blocks;        // In a row of the grid

  int window_chunks = 0, window_bytes = 0;  // Of one window of scales; each warp has two
  bool has_short_windows = false;           // Of fewer units than a ring

  // Shared memory holds the rings, x, the scales, the members' sums, the addends, each warp's list of pairs
  // and progress, the experts' counts and the ids, in this order.
  int x_offset = 0, x_chunks = 0;  // A chunk is one column's inputs to one unit
  int scales_offset = 0, sums_offset = 0, addends_offset = 0, lists_offset = 0, progress_offset = 0,
      counts_offset = 0, ids_offset = 0;

  // Such a call needs no schedule: each block makes one round, and the grid has a row for each choice.
  __host__ __device__ bool has_one_token() const { return m == 1; }
  __host__ __device__ bool combines() const { return routing.weights.data; }

  // Negative for an expert that is not here.
  __device__ int local_expert(int id) const {
    return id >= routing.first_expert && id - routing.first_expert < batches ? id - routing.first_expert : -1;
  }
};

// What a plan needs to know of a format.
struct UnitFacts {
  int inputs, stages, scale_rows, bands;
};

// Completes the call.
LaunchShape plan_experts(ExpertCall& call, const UnitFacts& unit, const DeviceFacts& device);

}  // namespace decodeops::gemv
