// Summarises each tile of each row. Tiles are independent, so any batch spreads evenly over the GPU.
#include "sampling/summary.h"

#include "device/launch.cuh"
#include "sampling/race.cuh"

namespace decodeops::sampling {
namespace {

constexpr int kWarps = 4;

struct SummaryArguments : FilterParams {
  Summaries summaries;
};

// Fills in the summary's weight, finalist and runner-up.
__device__ void race_tile(Summary& summary, const float (&values)[kLaneTokens], int tile,
                          const Settings& settings, bool are_probs) {
  const Weights weights(summary.best, settings.temperature, are_probs);
  float weight = 0, fastest = -INFINITY, second = -INFINITY;
  int finalist = lane_quad(tile, 0);
#pragma unroll
  for (int i = 0; i < kLaneQuads; ++i) {
    const RandomBits bits = random_bits(settings, lane_quad(tile, i));
    float speed = -INFINITY;
#pragma unroll
    for (int j = 0; j < kQuadSize; ++j) {
      const float value = values[i * kQuadSize + j];
      const float log2_weight = weights.log2_weight(are_probs ? fmaxf(value, 0) : value);
      weight += fast_exp2(log2_weight);
      speed = fmaxf(speed, rough_log2_speed(log2_weight, bits.of_token[j]));
    }
    second = fmaxf(second, fminf(speed, fastest));
    if (speed > fastest) fastest = speed, finalist = lane_quad(tile, i);
  }
  summary.weight = sum_lanes(weight);
  summary.finalist = index_of(best_of_lanes(rank_of(fastest, finalist)));
  const float other = finalist == summary.finalist ? second : fastest;
  summary.runner_up = value_of_key(__reduce_max_sync(kAllLanes, key_of(other))) + kRandomBits;
}

// The grid is [row, tiles], with a warp to a tile.
template <Race kRace>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    summary_kernel(const __grid_constant__ SummaryArguments params) {
  const Summaries& out = params.summaries;
  const int tile = blockIdx.y * kWarps + threadIdx.x / kWarpSize;
  const int64_t place = int64_t{blockIdx.x} * out.per_row + tile;
  warm_parameters(params);
  wait_for_prior_kernels();
  let_next_kernel_start();

  const PendingSettings pending(params);
  float values[kLaneTokens];
  load_tokens<kQuadSize>(values, params, lane_quad(tile, 0) * kQuadSize);
  const Settings& settings = pending.share(at<Settings>(dynamic_shared()));
  if (tile >= out.per_row) return;

  float best = -INFINITY;
  bool has_nan = false;
#pragma unroll
  for (const float value : values) best = fmaxf(best, value), has_nan |= value != value;
  Summary summary = {value_of_key(__reduce_max_sync(kAllLanes, key_of_any(has_nan ? NAN : best))), 0,
                     tile * kLaneQuads * kWarpSize, INFINITY};
  if (settings.top_k == 0) {
    if (kRace != Race::none) race_tile(summary, values, tile, settings, kRace == Race::of_probs);
  } else if (out.group_bests) {
    best = max_lanes<kTileGroups>(best);
    if (lane_id() < kTileGroups) out.group_bests[place * kTileGroups + lane_id()] = best;
  }
  if (lane_id() == 0) out.tiles[place] = summary;
}

}  // namespace

Summaries summarize(const FilterParams& params, Race race, const Gpu& gpu) {
  const int per_row = ceil_div(params.columns, kTileTokens);
  const size_t tiles = static_cast<size_t>(params.rows) * per_row;
  const size_t groups = params.top_k.values.data ? tiles * kTileGroups : 0;
  auto* scratch = static_cast<Summary*>(gpu.scratch(tiles * sizeof(Summary) + groups * sizeof(float)));
  const SummaryArguments arguments = {
      params, {scratch, groups ? reinterpret_cast<float*>(scratch + tiles) : nullptr, per_row}};

  const LaunchShape shape = {dim3(params.rows, ceil_div(per_row, kWarps)), kWarps * kWarpSize,
                             sizeof(Settings)};
  if (race == Race::none) launch<summary_kernel<Race::none>>(gpu, shape, arguments);
  if (race == Race::of_logits) launch<summary_kernel<Race::of_logits>>(gpu, shape, arguments);
  if (race == Race::of_probs) launch<summary_kernel<Race::of_probs>>(gpu, shape, arguments);
  return arguments.summaries;
}

}  // namespace decodeops::sampling
