// What the expert kernels know of a call.
#pragma once

#include <optional>

#include "device/launch_shape.cuh"
#include "gemv/call.cuh"
#include "gemv/experts/kernels.h"

namespace decodeops::gemv {

constexpr int kMaxExpertWarps = 8;
constexpr int kPairsAtOnce = 4096;
constexpr int kLoneStages = 3;

// A team of warps makes a tile of 16 outputs, and adds up through shared memory. Its members take the gates
// and the ups, and turns at the units along K. So `splits` counts warps, and `split_chunks` is all of K,
// rounded up to whole turns.
struct RoutedCall : Call {
  Routing routing;
  int outputs = 0;  // N, or half of it if gated

  Divisor members;
  int teams = 0;
  int warp_units = 0;

  // Shared memory starts with the rings, x, its scales, the weights' scales and the members' sums.
  int x_offset = 0, x_scales_offset = 0, scales_offset = 0, sums_offset = 0;
  int window_bytes = 0;  // Of one window of scales

  // Negative for an expert that is not here.
  __device__ int local_expert(int id) const {
    return id >= routing.first_expert && id - routing.first_expert < batches ? id - routing.first_expert : -1;
  }
};

// The grid is [panel of outputs, expert, run of kPairsAtOnce pairs].
struct ExpertCall : RoutedCall {
  Divisor top_k;
  int pairs = 0;
  bool has_factors = false;  // Alpha or input scales

  // With few pairs, a row of the grid stands for the expert of one pair.
  bool has_row_per_pair = false;
  int expert_rows = 0;  // One more row sees to the pairs whose experts are not here

  int early_blocks = 0;  // So many may start beside the kernel before, and have to wait for it

  int team_tiles = 0;    // In a panel
  int pass_columns = 0;  // The most pairs that share one reading of the weights
  int x_chunks = 0;      // That x has room for. A chunk is one column's inputs to one unit

  int window_chunks = 0;
  bool has_short_windows = false;  // Of fewer units than a ring
  int list_offset = 0;
};

// For one token. The grid is [panel of outputs, choice], and a team makes one tile. With routing weights, the
// grid has one row, and a team's members take the choices in place of gates and ups.
struct LoneCall : RoutedCall {
  int splits_log2 = 0;
  int release_chunk = 0;  // The next kernel may start once a block has come so far
};

// What a plan needs to know of a format.
struct UnitFacts {
  int inputs, stages, scale_rows, bands, lone_warps;
  bool has_scales;
};

// Each completes its call. A lone token has no shape if its x or its scales do not fit whole.
LaunchShape plan_experts(ExpertCall& call, const UnitFacts& unit, const DeviceFacts& device);
std::optional<LaunchShape> plan_lone_token(LoneCall& call, const UnitFacts& unit, const DeviceFacts& device);

// What follows from the result is worked out where it is used, and holds no register through the main loop.
__device__ inline int afresh(int value) { return static_cast<int>(pinned(static_cast<uint32_t>(value))); }

}  // namespace decodeops::gemv
