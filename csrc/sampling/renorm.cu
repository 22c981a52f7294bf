// renorm_probs: the distribution that `sample` draws from, written out.
#include "sampling/filters.cuh"

namespace decodeops::sampling {
namespace {

__device__ Kept filter(Cluster& cluster, const Row& row, Rank best, const Weights& weights,
                       const Settings& settings) {
  Kept kept = apply_top_k(cluster, row, best, settings.top_k, true);
  if (settings.top_p < 1 && kept.is_listed()) {
    kept = apply_top_p_to_list(cluster, kept, weights, settings.top_p);
  } else if (settings.top_p < 1) {
    auto search = bracket_top_p(cluster, row, kept.floor, best, weights, settings.top_p);
    kept = finish_top_p(cluster, search, weights);
  }
  kept.raise_floor(min_p_floor(weights, settings.min_p));
  if (kept.mass != 0) return kept;

  if (kept.is_listed()) {
    for_each_slot(kept.listed, [&](int slot) { kept.mass += listed_mass(slot, kept.floor, weights); });
    kept.mass = cluster.sum_in_block(kept.mass);
  } else {
    row.for_each_between(kept.floor, best, [&](float value, int) { kept.mass += weights.mass(value); });
    kept.mass = cluster.sum(kept.mass);
  }
  return kept;
}

struct RenormArguments : RenormParams {
  Summaries summaries;
};

__device__ void store_tile(const RenormParams& params, const Tile& tile) {
  const auto store_all = [&](DType dtype) {
    char* out = row_at(params.out, blockIdx.x) + tile.index(0) * bytes_of(dtype);
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      if (i * kWarpSize < params.columns - tile.index(0))
        store_float(out, i * kWarpSize, dtype, tile.value[i]);
    }
  };
  const DType dtype = params.out.dtype;
  dtype == DType::f32   ? store_all(DType::f32)
  : dtype == DType::f16 ? store_all(DType::f16)
                        : store_all(DType::bf16);
}

__global__ void __launch_bounds__(kMaxThreads) renorm_kernel(const __grid_constant__ RenormArguments params) {
  Cluster cluster;
  const Settings& settings = share_settings(params, Cluster::memory().settings);
  const Row row(params, params.summaries);
  wait_for_prior_kernels();
  let_next_kernel_start();
  const Rank best = rank_of_any(value_of(row.best_tile(cluster)), 0);
  const Weights weights(value_of(best), 1, true);

  // A row without a distribution keeps nothing, and 0 * inf makes all of it NaN.
  Kept kept = {~Rank{0}};
  if (has_distribution(best, true)) kept = filter(cluster, row, best, weights, settings);
  const float scale = __frcp_rn(static_cast<float>(kept.mass) * (1 / Weights::kUnitMass));

  row.for_each_tile([&](const Summary& summary) { return !(summary.best >= value_of(kept.floor)); },
                    [&](int number, int) {
                      Tile tile = {number};
#pragma unroll
                      for (float& value : tile.value) value = 0 * scale;
                      store_tile(params, tile);
                    });
  row.for_each_tile_from(kept.floor, [&](Tile tile) {
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      tile.value[i] =
          (reaches(tile.value[i], tile.index(i), kept.floor) ? weights.weight(tile.value[i]) : 0) * scale;
    }
    store_tile(params, tile);
  });
  cluster.disband();
}

}  // namespace

void renorm_probs(const RenormParams& params, const Gpu& gpu) {
  const RenormArguments arguments = {params, summarize(params, Race::none, gpu)};
  const bool searches_row = params.top_p.data && !params.top_k.values.data;
  launch<renorm_kernel>(gpu, row_launch(params, searches_row ? 4 : 1, gpu.device), arguments);
}

}  // namespace decodeops::sampling
