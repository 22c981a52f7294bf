// Summarises each tile of each row. Tiles are independent, so any batch spreads evenly over the GPU.
#include "sampling/summary.h"

#include <algorithm>
#include <climits>

#include "device/launch.cuh"
#include "sampling/race.cuh"

namespace decodeops::sampling {
namespace {

constexpr int kWarps = 4;
constexpr int kBlocksPerMultiprocessor = 8;
constexpr int kMaxTurns = 5;  // Of a warp. More would spread its set-up thinner, but make the last wave long

struct SummaryArguments : FilterParams {
  Summaries summaries;
};

using Tokens = float[kLaneTokens];

__device__ void draw_times(int (&times)[kLaneTokens], int tile, const Settings& settings) {
#pragma unroll
  for (int i = 0; i < kLaneQuads; ++i) {
    const RandomBits bits = random_bits(settings, lane_quad(tile, i));
#pragma unroll
    for (int j = 0; j < kQuadSize; ++j) times[i * kQuadSize + j] = pinned(rough_time(bits.of_token[j]));
  }
}

// Fills in all but the summary's best value and its finalist's values.
__device__ void race_tile(Summary& summary, const Tokens& values, const int (&times)[kLaneTokens],
                          const Settings& settings, bool are_probs) {
  Tokens weights;
  Weights(summary.best, settings.temperature, are_probs).weigh(values, [&](int i, float weight) {
    weights[i] = weight;
  });
  if (settings.top_p < 1) {
    float weight = 0, heavy = 0;
#pragma unroll
    for (const float one : weights) weight += one;
    summary.weight = sum_lanes(weight);
#pragma unroll
    for (const float one : weights) {
      if (one > summary.weight * (1.0f / kTileTokens)) heavy += one;
    }
    summary.heavy = sum_lanes(heavy);
  }

  // A quad's key is its rough speed made unsigned, with its number in place of bits that do not matter.
  uint32_t fastest = 0, second = 0;
#pragma unroll
  for (int i = 0; i < kLaneQuads; ++i) {
    int speed = INT_MIN;
#pragma unroll
    for (int j = i * kQuadSize; j < (i + 1) * kQuadSize; ++j)
      speed = max(speed, rough_speed(weights[j], times[j]));
    const uint32_t key = mask_and_flip(speed, 0xFFFF0000, 1u << 31 | lane_quad(0, i));
    second = max(second, min(key, fastest));
    fastest = max(fastest, key);
  }
  const uint32_t finalist = __reduce_max_sync(kAllLanes, fastest);
  const uint32_t runner_up = __reduce_max_sync(kAllLanes, fastest == finalist ? second : fastest);
  summary.finalist = static_cast<int16_t>(finalist);
  summary.runner_up = static_cast<int16_t>((runner_up ^ 1u << 31) >> 16);
}

// The grid is [row, part of the row]. A row's warps take turns at its tiles.
template <Race kRace>
__global__ void __launch_bounds__(kWarps* kWarpSize, kBlocksPerMultiprocessor)
    summary_kernel(const __grid_constant__ SummaryArguments params) {
  const Summaries& out = params.summaries;
  const int first = blockIdx.y * kWarps + warp_id(), step = gridDim.y * kWarps;
  warm_parameters(params);
  // The settings would queue behind the row, and a warp with one tile has nothing to do until they arrive.
  const bool has_many_tiles = first + step < out.per_row;
  if (has_many_tiles) prefetch_tile(params, first);
  wait_for_prior_kernels();
  let_next_kernel_start();

  const Settings settings = share_settings(params, at<Settings>(dynamic_shared()));
  if (!has_many_tiles) prefetch_tile(params, first);

#pragma unroll 1
  for (int tile = first; tile < out.per_row; tile += step) {
    prefetch_tile(params, tile + step);
    const bool races = kRace != Race::none && settings.top_k == 0;
    int times[kLaneTokens];  // Drawn while the tile is on its way to L2
    if (races) draw_times(times, tile, settings);
    Tokens values;
    load_tokens<kQuadSize>(values, params, lane_quad(tile, 0) * kQuadSize);
    const int64_t place = int64_t{blockIdx.x} * out.per_row + tile;
    float best = values[0];
#pragma unroll
    for (int i = 1; i < kLaneTokens; ++i) best = max_or_nan(best, values[i]);
    // Where there is no race, any quad might win.
    Summary summary = {value_of_key(__reduce_max_sync(kAllLanes, key_of_any(best))), 0, 0, 0, INT16_MAX};
    if (races) race_tile(summary, values, times, settings, kRace == Race::of_probs);
    if (settings.top_k > 0 && out.group_bests) {
      best = max_lanes<kTileGroups>(best);
      if (lane_id() < kTileGroups) out.group_bests[place * kTileGroups + lane_id()] = best;
    }
    if (lane_id() == 0) at<uint4>(out.tiles + place) = at<uint4>(&summary);
#pragma unroll
    for (int i = 0; i < kLaneQuads; ++i) {
      const float* quad = values + i * kQuadSize;
      if (lane_quad(0, i) == summary.finalist)
        at<float4>(out.tiles[place].values) = {quad[0], quad[1], quad[2], quad[3]};
    }
  }
}

}  // namespace

Summaries summarize(const FilterParams& params, Race race, const Gpu& gpu) {
  const int per_row = ceil_div(params.columns, kTileTokens);
  const size_t tiles = static_cast<size_t>(params.rows) * per_row;
  const size_t groups = params.top_k.values.data ? tiles * kTileGroups : 0;
  auto* scratch = static_cast<Summary*>(gpu.scratch(tiles * sizeof(Summary) + groups * sizeof(float)));
  const SummaryArguments arguments = {
      params, {scratch, groups ? reinterpret_cast<float*>(scratch + tiles) : nullptr, per_row}};

  const int one_wave = kBlocksPerMultiprocessor * gpu.device.multiprocessors / params.rows;
  const int blocks = std::clamp(one_wave, ceil_div(per_row, kWarps * kMaxTurns), ceil_div(per_row, kWarps));
  // As a large kernel it splits L1 and shared memory as the next one does, which can then start beside it.
  const LaunchShape shape = {dim3(params.rows, blocks), kWarps * kWarpSize, 2048};
  if (race == Race::none) launch<summary_kernel<Race::none>>(gpu, shape, arguments);
  if (race == Race::of_logits) launch<summary_kernel<Race::of_logits>>(gpu, shape, arguments);
  if (race == Race::of_probs) launch<summary_kernel<Race::of_probs>>(gpu, shape, arguments);
  return arguments.summaries;
}

}  // namespace decodeops::sampling
