// sample: the winner of a race among the kept tokens. See docs/sampling-kernel.md.
#include "sampling/filters.cuh"
#include "sampling/race.cuh"

namespace decodeops::sampling {
namespace {

// Rejection takes 1 + ln(1 / p) rounds on average, and a batch waits for its unluckiest row.
constexpr float kLeastRejectionTopP = 0.6f;
constexpr int kMaxRejectionRounds = 16;  // They come in pairs

struct SampleArguments : SampleParams {
  Summaries summaries;
};

__device__ int first_best_in_tile(Cluster& cluster, const Row& row, int tile) {
  const int end = min((tile + 1) * kTileTokens, row.size());
  Rank best = 0;
#pragma unroll 1
  for (int index = tile * kTileTokens + threadIdx.x; index < end; index += Cluster::block_size())
    best = max(best, rank_of_any(row[index], index));
  return index_of(cluster.best_in_block(best));
}

__device__ int race_list(Cluster& cluster, const Kept& kept, const Weights& weights,
                         const Settings& settings) {
  Rank mine = 0;
  for_each_slot(kept.listed, [&](int slot) {
    const Rank entry = Cluster::list()[slot];
    if (entry < kept.floor) return;
    const uint32_t index = index_of(entry);
    const auto quad = bits_as<uint4>(random_bits(settings, index / kQuadSize));
    const uint32_t bits = index & 2 ? (index & 1 ? quad.w : quad.z) : (index & 1 ? quad.y : quad.x);
    mine = max(mine, rank_of(log2_speed(weights.log2_weight(value_of(entry)), bits), index));
  });
  return index_of(cluster.best_in_block(mine));
}

// The fastest token from `floor` up that min-p keeps, or -1 if there is none. The tiles' finalists run first,
// and then the whole of any tile whose runner-up might beat their winner.
__device__ int race_row(Cluster& cluster, const Row& row, Rank floor, const Weights& weights,
                        const Settings& settings) {
  floor = max(floor, min_p_floor(weights, settings.min_p));
  Rank fastest = floor_of(-INFINITY);
  const auto race_quad = [&](int quad) {
    float values[kQuadSize];
    row.load_quad(values, quad);
    const RandomBits bits = random_bits(settings, quad);
#pragma unroll
    for (int i = 0; i < kQuadSize; ++i) {
      const int index = quad * kQuadSize + i;
      const Rank mine = rank_of(log2_speed(weights.log2_weight(values[i]), bits.of_token[i]), index);
      if (reaches(values[i], index, floor)) fastest = max(fastest, mine);
    }
  };
  const auto runner_up = [&](const Summary& summary) {
    return log2_speed_bound(summary.runner_up) + weights.log2_weight(summary.best) + 2 * weights.tolerance();
  };

  float threat = -INFINITY;
  row.for_each_summary([&](const Summary& summary, int tile) {
    if (summary.best < value_of(floor)) return;
    race_quad(tile * kTileTokens / kQuadSize + summary.finalist);
    threat = fmaxf(threat, runner_up(summary));
  });
  fastest = cluster.best_in_block(fastest, threat);
  const float to_beat = value_of(fastest);
  if (threat < to_beat) return index_of(fastest);

  row.for_each_tile(
      [&](const Summary& summary) {
        return summary.best >= value_of(floor) && runner_up(summary) >= to_beat;
      },
      [&](int tile, int) {
#pragma unroll 1
        for (int i = 0; i < kLaneQuads; ++i) race_quad(lane_quad(tile, i));
      });
  return index_of(cluster.best(fastest));
}

// How far, beside the row's weight, a sum of floats may be from that of the exact masses. Each token adds the
// rounding of its mass, and its part in a thread's sum.
__device__ float sum_tolerance(const Row& row, const Weights& weights) {
  return weights.sum_tolerance() + 0x1p-35f * row.size();
}

// From the summaries alone: at most the weight of the tokens above one of this value, and the row's weight.
__device__ float2 bound_weight_above(Cluster& cluster, const Row& row, float value, const Weights& weights) {
  const float own = weights.weight(value),
              light_below = own * kTileTokens * (1 - sum_tolerance(row, weights));
  float2 sums = {0, 0};
  row.for_each_summary([&](const Summary& summary, int) {
    if (summary.best < value_of(lowest_possible(weights.are_probs()))) return;
    const float scale = weights.weight(summary.best), weight = scale * summary.weight;
    if (summary.best >= value) sums.x += weight < light_below ? scale * summary.heavy : weight;
    sums.y += weight;
  });
  sums = cluster.sum_in_block(sums);
  return {sums.x - own, sums.y};
}

// Tokens that tie with a floor reach it in the tiles before its own, and not in those after. So a pass needs
// only a least value for each tile, which leaves out the ties in the floor's own.
__device__ uint32_t tile_of(Rank floor) { return static_cast<uint32_t>(index_of(floor)) / kTileTokens; }

__device__ float least_value(Rank floor, uint32_t tile) {
  return value_of_key(static_cast<uint32_t>(floor >> 32) + (tile >= tile_of(floor)));
}

// This thread's share of those that are left out.
__device__ float weight_of_ties(const Row& row, Rank floor, const Weights& weights) {
  if (blockIdx.y != Cluster::blocks() - 1 || index_of(floor) < 0) return 0;
  int count = 0;
#pragma unroll 1
  for (int index = tile_of(floor) * kTileTokens + threadIdx.x; index <= index_of(floor);
       index += Cluster::block_size())
    count += row[index] == value_of(floor);
  return count > 0 ? count * weights.weight(value_of(floor)) : 0;
}

// The weights of the tokens from two ranks up, in one pass.
__device__ float2 weights_from(Cluster& cluster, const Row& row, Rank lower, Rank higher,
                               const Weights& weights) {
  float2 sums = {weight_of_ties(row, lower, weights), weight_of_ties(row, higher, weights)};
  row.for_each_tile_from<kQuadSize>(lower, [&](const Tile& tile) {
    const float2 least = {least_value(lower, tile.number), least_value(higher, tile.number)};
    float2 of_tile = {0, 0};
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      const float weight = weights.weight(tile.value[i]);
      if (tile.value[i] >= least.x) of_tile.x += weight;
      if (tile.value[i] >= least.y) of_tile.y += weight;
    }
    sums.x += of_tile.x, sums.y += of_tile.y;
  });
  return cluster.sum(sums);
}

// A token that beats more rivals than it has to, and is itself kept, is the winner. So top-p needs no floor:
// the race is run again among the tokens above each winner that fails. Returns -1 if that settles nothing.
__device__ int race_by_rejection(Cluster& cluster, const Row& row, const Weights& weights,
                                 const Settings& settings) {
  Rank floor = lowest_possible(weights.are_probs());
  float total = 0;
#pragma unroll 1
  for (int round = 0; round < kMaxRejectionRounds; ++round) {
    const Rank above_last = floor;
    const int winner = race_row(cluster, row, floor, weights, settings);
    if (winner < 0) return index_of(above_last - 1);
    if (settings.top_p == 1) return winner;
    floor = rank_of(row[winner], winner) + 1;

    // A token is kept if those above it weigh less than p of the row. The summaries show that of most
    // winners. The others wait for the next winner, so that one pass tests two.
    const auto excess = [&](float above) { return __fdividef(above, total) - settings.top_p; };
    const auto is_kept = [&](float above) { return excess(above) < -sum_tolerance(row, weights); };
    const auto is_dropped = [&](float above) { return excess(above) > sum_tolerance(row, weights); };
    if (round % 2 == 0) {
      const float2 bound = bound_weight_above(cluster, row, value_of(floor - 1), weights);
      total = bound.y;
      if (is_kept(bound.x)) return winner;
    } else {
      const float2 above = weights_from(cluster, row, above_last, floor, weights);
      if (is_kept(above.x)) return index_of(above_last - 1);
      if (is_dropped(above.x) && is_kept(above.y)) return index_of(floor - 1);
      if (!is_dropped(above.y)) break;
    }
  }
  return -1;
}

template <bool kFromProbs>
__device__ int choose_token(Cluster& cluster, const Row& row, const Settings& settings) {
  const Rank best_tile = row.best_tile(cluster);
  if (settings.top_k == 1 || !has_distribution(best_tile, kFromProbs))
    return first_best_in_tile(cluster, row, index_of(best_tile));

  const Rank best = rank_of(value_of(best_tile), 0);
  Kept kept = apply_top_k(cluster, row, best, settings.top_k, kFromProbs);
  const Weights weights(value_of(best), settings.temperature, kFromProbs);
  if (kept.is_listed()) {
    if (settings.top_p < 1) kept = apply_top_p_to_list(cluster, kept, weights, settings.top_p);
    kept.raise_floor(min_p_floor(weights, settings.min_p));
    return race_list(cluster, kept, weights, settings);
  }

  if (settings.top_k == 0 && settings.top_p >= kLeastRejectionTopP) {
    const int winner = race_by_rejection(cluster, row, weights, settings);
    if (winner >= 0) return winner;
  }
  if (settings.top_p < 1) {
    // Only a winner from inside the bracket needs the rest of the search.
    auto search = bracket_top_p(cluster, row, kept.floor, best, weights, settings.top_p);
    const int winner = race_row(cluster, row, search.low, weights, settings);
    if (rank_of(row[winner], winner) >= search.high) return winner;
    kept = finish_top_p(cluster, search, weights);
  }
  return race_row(cluster, row, kept.floor, weights, settings);
}

template <bool kFromProbs>
__global__ void __launch_bounds__(kMaxThreads) sample_kernel(const __grid_constant__ SampleArguments params) {
  Cluster cluster;
  const Settings& settings = PendingSettings(params).share(Cluster::memory().settings);
  wait_for_prior_kernels();
  let_next_kernel_start();
  const int token = choose_token<kFromProbs>(cluster, Row(params, params.summaries), settings);
  if (threadIdx.x == 0 && blockIdx.y == 0) params.out[blockIdx.x] = token;
  cluster.disband();
}

}  // namespace

void sample(const SampleParams& params, const Gpu& gpu) {
  const SampleArguments arguments = {
      params, summarize(params, params.are_probs ? Race::of_probs : Race::of_logits, gpu)};
  const float passes = params.top_p.data && !params.top_k.values.data ? 2 : 0.1f;
  const LaunchShape shape = row_launch(params, passes, gpu.device);
  params.are_probs ? launch<sample_kernel<true>>(gpu, shape, arguments)
                   : launch<sample_kernel<false>>(gpu, shape, arguments);
}

}  // namespace decodeops::sampling
