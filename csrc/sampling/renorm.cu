// renorm_probs: the distribution that `sample` draws from, written out.
#include "sampling/filters.cuh"

namespace decodeops::sampling {
namespace {

__device__ void store_quad(const RenormParams& params, const Quad& quad) {
  char* out = row_at(params.out, blockIdx.x);
  const DType dtype = params.out.dtype;
  const float* x = quad.value;
  if (params.columns % kQuadSize != 0) {
#pragma unroll
    for (int i = 0; i < kQuadSize; ++i) {
      if (quad.index(i) < params.columns) store_float(out, quad.index(i), dtype, x[i]);
    }
  } else if (dtype == DType::f32) {
    reinterpret_cast<float4*>(out)[quad.number] = {x[0], x[1], x[2], x[3]};
  } else {
    reinterpret_cast<uint2*>(out)[quad.number] = {pack(x[0], x[1], dtype), pack(x[2], x[3], dtype)};
  }
}

__device__ Kept filter(Team& team, const Row& row, const Survey& found, const Weights& weights,
                       const Settings& settings) {
  Kept kept = apply_top_k(team, row, found, settings.top_k, true);
  if (settings.top_p < 1 && kept.is_listed()) {
    kept = apply_top_p_to_list(team, kept, weights, settings.top_p);
  } else if (settings.top_p < 1) {
    auto search = bracket_top_p(team, row, kept.floor, found.best, weights, settings.top_p);
    kept = finish_top_p(team, search, weights);
  }
  kept.raise_floor(min_p_floor(weights, settings.min_p));
  if (kept.mass != 0) return kept;

  if (kept.is_listed()) {
    kept.mass =
        team.sum_in_block(kept.list.entry >= kept.floor ? weights.mass(value_of(kept.list.entry)) : 0);
  } else {
    row.for_each_between(kept.floor, found.best, [&](float value, int) { kept.mass += weights.mass(value); });
    kept.mass = team.sum(kept.mass);
  }
  return kept;
}

__global__ void __launch_bounds__(kMaxThreads) renorm_kernel(const __grid_constant__ RenormParams params) {
  wait_for_prior_kernels();
  let_next_kernel_start();
  Team team;
  Row row(params);
  const PendingSettings pending(params);
  const Rank own_best = row.find_own_best();
  const Settings& settings = pending.share(Team::memory().settings);
  const Survey found = survey(team, own_best, settings.top_k);
  const Weights weights(value_of(found.best), 1, true);

  // A row without a distribution keeps nothing, and 0 * inf makes all of it NaN.
  Kept kept = {~Rank{0}};
  if (has_distribution(found.best, true)) kept = filter(team, row, found, weights, settings);
  const float scale = __frcp_rn(static_cast<float>(kept.mass) * (1 / Weights::kUnitMass));

  const auto write = [&](Quad quad) {
#pragma unroll
    for (int i = 0; i < kQuadSize; ++i) {
      quad.value[i] = (quad.reaches(i, kept.floor) ? weights.weight(quad.value[i]) : 0) * scale;
    }
    store_quad(params, quad);
  };
  if (row.reaches(kept.floor)) {
    row.for_each_quad(write);
  } else {
    const float zero = 0 * scale;
#pragma unroll 1
    for (int number = Row::first_quad(); kQuadSize * number < row.size(); number += Row::quad_step()) {
      store_quad(params, {{zero, zero, zero, zero}, number});
    }
  }
  team.disband();
}

}  // namespace

void renorm_probs(const RenormParams& params, const Gpu& gpu) {
  launch<renorm_kernel>(gpu, team_launch(params, gpu.device), params);
}

}  // namespace decodeops::sampling
