// sample: a race among the kept tokens. Each draws an exponential time and divides it by its weight, and the
// first to arrive wins, which it does with just its probability. See docs/sampling-kernel.md.
#include "device/philox.cuh"
#include "sampling/filters.cuh"

namespace decodeops::sampling {
namespace {

// -ln(1 - u) for a uniform u. Unlikely tokens win only with tiny times, which a logarithm near 1 would blur.
__device__ float exponential(uint32_t bits) {
  const float u = fminf(fmaf(static_cast<float>(bits), 0x1p-32f, 0x1p-33f), 1 - 0x1p-24f);
  const float series = fmaf(fmaf(fmaf(fmaf(0.2f, u, 0.25f), u, 1.0f / 3), u, 0.5f), u, 1);
  return u < 0.0625f ? u * series : -kLn2 * fast_log2(1 - u);
}

// A token's time depends on nothing but the seed, the offset, its index and its weight.
__device__ uint4 random_bits(const Settings& settings, uint32_t quad) {
  return philox(settings.seed, {quad, 0, settings.offset.x, settings.offset.y});
}

__device__ float log2_speed(const Weights& weights, float value, uint32_t bits) {
  return weights.log2_weight(value) - fast_log2(exponential(bits));
}

__device__ int race_list(Team& team, const Kept& kept, const Weights& weights, const Settings& settings) {
  Rank mine = 0;
  if (kept.list.entry >= kept.floor) {
    const uint32_t index = index_of(kept.list.entry);
    const uint4 quad = random_bits(settings, index / kQuadSize);
    const uint32_t bits = index & 2 ? (index & 1 ? quad.w : quad.z) : (index & 1 ? quad.y : quad.x);
    mine = rank_of(log2_speed(weights, value_of(kept.list.entry), bits), index);
  }
  return index_of(team.best_in_block(mine));
}

__device__ int race_row(Team& team, const Row& row, Rank floor, const Weights& weights,
                        const Settings& settings) {
  float best = -INFINITY;
  int best_index = 0;
  row.for_each_quad_from(floor, [&](const Quad& quad) {
    const uint4 random = random_bits(settings, quad.number);
    const uint32_t bits[] = {random.x, random.y, random.z, random.w};
#pragma unroll
    for (int i = 0; i < kQuadSize; ++i) {
      const float mine = log2_speed(weights, quad.value[i], bits[i]);
      if (quad.reaches(i, floor) & (mine > best)) best = mine, best_index = quad.index(i);
    }
  });
  return index_of(team.best(rank_of(best, best_index)));
}

template <bool kFromProbs>
__device__ int choose_token(const SampleParams& params, Team& team) {
  Row row(params);
  const PendingSettings pending(params);
  const Rank own_best = row.find_own_best();
  const Settings& settings = pending.share(Team::memory().settings);
  const Survey found = survey(team, own_best, settings.top_k);
  if (settings.top_k == 1 || !has_distribution(found.best, kFromProbs)) return index_of(found.best);

  Kept kept = apply_top_k(team, row, found, settings.top_k, kFromProbs);
  const Weights weights(value_of(found.best), settings.temperature, kFromProbs);
  if (kept.is_listed()) {
    if (settings.top_p < 1) kept = apply_top_p_to_list(team, kept, weights, settings.top_p);
    kept.raise_floor(min_p_floor(weights, settings.min_p));
    return race_list(team, kept, weights, settings);
  }

  const auto race_from = [&](Rank floor) {
    return race_row(team, row, max(floor, min_p_floor(weights, settings.min_p)), weights, settings);
  };
  if (settings.top_p < 1) {
    // A token that beats more rivals than it has to, and is itself kept, is the winner.
    auto search = bracket_top_p(team, row, kept.floor, found.best, weights, settings.top_p);
    const int winner = race_from(search.low);
    if (rank_of(row[winner], winner) >= search.high) return winner;
    kept = finish_top_p(team, search, weights);
    if (rank_of(row[winner], winner) >= kept.floor) return winner;
  }
  return race_from(kept.floor);
}

template <bool kFromProbs>
__global__ void __launch_bounds__(kMaxThreads) sample_kernel(const __grid_constant__ SampleParams params) {
  wait_for_prior_kernels();
  let_next_kernel_start();
  Team team;
  const int token = choose_token<kFromProbs>(params, team);
  if (threadIdx.x == 0 && blockIdx.y == 0) params.out[blockIdx.x] = token;
  team.disband();
}

}  // namespace

void sample(const SampleParams& params, const Gpu& gpu) {
  const LaunchShape shape = team_launch(params, gpu.device);
  params.are_probs ? launch<sample_kernel<true>>(gpu, shape, params)
                   : launch<sample_kernel<false>>(gpu, shape, params);
}

}  // namespace decodeops::sampling
