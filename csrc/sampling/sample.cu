// sample: the winner of a race among the kept tokens. See docs/sampling-kernel.md.
#include "sampling/filters.cuh"
#include "sampling/race.cuh"

namespace decodeops::sampling {
namespace {

// Rejection takes 1 + ln(1 / p) rounds on average, and a batch waits for its unluckiest row.
constexpr float kLeastRejectionTopP = 0.6f;
constexpr int kMaxRejectionRounds = 8;  // Of two races each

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

// A heat is the part of a race that one thread runs.
struct Heat {
  Rank fastest = floor_of(-INFINITY);  // Its speed and index
  float threat = -INFINITY;            // A bound on the speed of all its other tokens

  __device__ void race_quad(int quad, const float (&values)[kQuadSize], Rank floor, const Weights& weights,
                            const Settings& settings) {
    const RandomBits bits = random_bits(settings, quad);
    float speeds[kQuadSize], best = -INFINITY;
#pragma unroll
    for (int i = 0; i < kQuadSize; ++i) {
      const float speed = log2_speed(weights.log2_weight(values[i]), bits.of_token[i]);
      speeds[i] = reaches(values[i], quad * kQuadSize + i, floor) ? speed : -INFINITY;
      threat = fmaxf(threat, fminf(speeds[i], best));
      best = fmaxf(best, speeds[i]);
    }
    const int first = speeds[0] == best ? 0 : speeds[1] == best ? 1 : speeds[2] == best ? 2 : 3;
    threat = fmaxf(threat, fminf(best, value_of(fastest)));
    fastest = max(fastest, rank_of(best, quad * kQuadSize + first));
  }
};

// The rank of the fastest token from `floor` up that min-p keeps. The tiles' finalists run first, and then
// the whole of any tile whose runner-up might beat their winner. `heat` is left with this thread's fastest
// finalist, and with a threat that holds for all tokens but the threads' fastest.
__device__ Rank race_row(Cluster& cluster, const Row& row, Rank floor, const Weights& weights,
                         const Settings& settings, Heat& heat) {
  floor = max(floor, min_p_floor(weights, settings.min_p));
  const auto runner_up = [&](const Summary& summary) {
    return log2_speed_bound(summary.runner_up) + weights.log2_weight(summary.best) + 2 * weights.tolerance();
  };
  row.for_each_summary([&](const Summary& summary, int tile) {
    if (summary.best < value_of(floor)) return;
    heat.race_quad(tile * (kTileTokens / kQuadSize) + summary.finalist, summary.values, floor, weights,
                   settings);
    heat.threat = fmaxf(heat.threat, runner_up(summary));
  });
  Heat whole = {cluster.best_in_block(heat.fastest, heat.threat)};
  const float to_beat = value_of(whole.fastest);
  if (heat.threat < to_beat) return row.rank_of_finalist(index_of(whole.fastest));

  row.for_each_tile(
      [&](const Summary& summary) {
        return summary.best >= value_of(floor) && runner_up(summary) >= to_beat;
      },
      [&](int tile, int) {
#pragma unroll 1
        for (int i = 0; i < kLaneQuads; ++i) {
          float values[kQuadSize];
          row.load_quad(values, lane_quad(tile, i));
          whole.race_quad(lane_quad(tile, i), values, floor, weights, settings);
        }
      });
  const int winner = index_of(cluster.best(whole.fastest));
  return rank_of(row[winner], winner);
}

__device__ Rank race_row(Cluster& cluster, const Row& row, Rank floor, const Weights& weights,
                         const Settings& settings) {
  Heat heat;
  return race_row(cluster, row, floor, weights, settings, heat);
}

// The fastest token above a race's winner, from what that race left behind. If that is not enough to tell,
// the same winner again.
__device__ Rank next_winner(Cluster& cluster, const Row& row, Rank winner, const Heat& heat) {
  const bool is_above =
      value_of(heat.fastest) > heat.threat && row.rank_of_finalist(index_of(heat.fastest)) > winner;
  const Rank fastest = cluster.best_in_block(is_above ? heat.fastest : 0);
  return fastest != 0 ? row.rank_of_finalist(index_of(fastest)) : winner;
}

// Parts of the row's weight are added up in fixed point, which one instruction can do across a warp.
constexpr float kWholeRow = 0x1p31f;

// How far, beside the row's weight, a sum of floats may be from that of the exact masses. Each token adds the
// rounding of its mass, and its part in a thread's sum. Each thread of a pass rounds its sum to fixed point.
__device__ float sum_tolerance(const Row& row, const Weights& weights) {
  return weights.sum_tolerance() + 0x1p-35f * row.size() + kMaxClusterSize * kMaxThreads / kWholeRow / 2;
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

// A factor in place of a branch. ptxas gives predicated sums one predicate, so each would wait for the last.
__device__ float one_if(bool condition) { return condition ? 1.0f : 0.0f; }

// Tokens that tie with a floor reach it in the tiles before its own, and not in those after. So a pass needs
// only a least value for each tile, which leaves out the ties in the floor's own.
__device__ int tile_of(Rank floor) { return static_cast<uint32_t>(index_of(floor)) / kTileTokens; }

__device__ float least_value(Rank floor, int tile) {
  return value_of_key(static_cast<uint32_t>(floor >> 32) + (tile >= tile_of(floor)));
}

// This lane's share of those that are left out.
__device__ float weight_of_ties(const Tile& tile, Rank floor, const Weights& weights) {
  if (tile.number != tile_of(floor)) return 0;
  const float end = static_cast<float>(index_of(floor) + 1 - tile.index(0));
  float count = 0;
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i)
    count += one_if(tile.value[i] == value_of(floor)) * __saturatef(end - i * kWarpSize);
  return count * weights.weight(value_of(floor));
}

// The parts of the row's `total` weight that the tokens from two ranks up have, in one pass.
__device__ float2 parts_from(Cluster& cluster, const Row& row, Rank lower, Rank higher,
                             const Weights& weights, float total) {
  float2 sums = {0, 0};
  row.for_each_tile_from(lower, [&](const Tile& tile) {
    const float2 least = {least_value(lower, tile.number), least_value(higher, tile.number)};
    sums.x += weight_of_ties(tile, lower, weights), sums.y += weight_of_ties(tile, higher, weights);
    float2 of_tile = {0, 0};
    weights.weigh(tile.value, [&](int i, float weight) {
      of_tile.x += weight * one_if(tile.value[i] >= least.x);
      of_tile.y += weight * one_if(tile.value[i] >= least.y);
    });
    sums.x += of_tile.x * weights.of_best(), sums.y += of_tile.y * weights.of_best();
  });
  const float scale = __fdividef(kWholeRow, total);
  const uint2 parts = cluster.sum(uint2{__float2uint_rn(sums.x * scale), __float2uint_rn(sums.y * scale)});
  return {parts.x / kWholeRow, parts.y / kWholeRow};
}

// A token that beats more rivals than it has to, and is itself kept, is the winner. So top-p needs no floor:
// the race is run again among the tokens above each winner that fails. Returns -1 if that settles nothing.
__device__ int race_by_rejection(Cluster& cluster, const Row& row, float best, bool are_probs,
                                 const Settings& settings) {
  Rank floor = lowest_possible(are_probs);
#pragma unroll 1
  for (int round = 0; round < kMaxRejectionRounds; ++round) {
    // Outside the loop, all that follows from the weights would be worked out at once and fill the registers.
    const Weights weights(best, settings.temperature, are_probs);
    Heat heat;
    const Rank first = race_row(cluster, row, floor, weights, settings, heat);
    if (settings.top_p == 1) return index_of(first);

    // A token is kept if those above it weigh less than p of the row. The summaries show that of most
    // winners. The others wait for the next winner, so that one pass tests two.
    const float2 bound = bound_weight_above(cluster, row, value_of(first), weights);
    const auto is_kept = [&](float part) { return part < settings.top_p - sum_tolerance(row, weights); };
    const auto is_dropped = [&](float part) { return part > settings.top_p + sum_tolerance(row, weights); };
    if (is_kept(__fdividef(bound.x, bound.y))) return index_of(first);

    floor = next_winner(cluster, row, first, heat) + 1;
    const float2 above = parts_from(cluster, row, first + 1, floor, weights, bound.y);
    if (is_kept(above.x)) return index_of(first);
    if (is_dropped(above.x) && is_kept(above.y)) return index_of(floor - 1);
    if (!is_dropped(above.y)) break;
  }
  return -1;
}

template <bool kFromProbs>
__device__ int choose_token(Cluster& cluster, const Row& row, const Settings& settings) {
  const Rank best_tile = row.best_tile(cluster);
  if (settings.top_k == 1 || !has_distribution(best_tile, kFromProbs))
    return first_best_in_tile(cluster, row, index_of(best_tile));

  const Rank best = rank_of(value_of(best_tile), 0);
  if (settings.top_k == 0 && settings.top_p >= kLeastRejectionTopP) {
    const int winner = race_by_rejection(cluster, row, value_of(best), kFromProbs, settings);
    if (winner >= 0) return winner;
  }

  Kept kept = apply_top_k(cluster, row, best, settings.top_k, kFromProbs);
  const Weights weights(value_of(best), settings.temperature, kFromProbs);
  if (kept.is_listed()) {
    if (settings.top_p < 1) kept = apply_top_p_to_list(cluster, kept, weights, settings.top_p);
    kept.raise_floor(min_p_floor(weights, settings.min_p));
    return race_list(cluster, kept, weights, settings);
  }

  if (settings.top_p < 1) {
    // Only a winner from inside the bracket needs the rest of the search.
    auto search = bracket_top_p(cluster, row, kept.floor, best, weights, settings.top_p);
    const Rank winner = race_row(cluster, row, search.low, weights, settings);
    if (winner >= search.high) return index_of(winner);
    kept = finish_top_p(cluster, search, weights);
  }
  return index_of(race_row(cluster, row, kept.floor, weights, settings));
}

template <bool kFromProbs>
__global__ void __launch_bounds__(kMaxThreads) sample_kernel(const __grid_constant__ SampleArguments params) {
  Cluster cluster;
  const Settings& settings = share_settings(params, Cluster::memory().settings);
  const Row row(params, params.summaries);
  wait_for_prior_kernels();
  let_next_kernel_start();
  const int token = choose_token<kFromProbs>(cluster, row, settings);
  if (threadIdx.x == 0 && blockIdx.y == 0) params.out[blockIdx.x] = token;
  cluster.disband();
}

}  // namespace

void sample(const SampleParams& params, const Gpu& gpu) {
  const SampleArguments arguments = {
      params, summarize(params, params.are_probs ? Race::of_probs : Race::of_logits, gpu)};
  const bool rejects = params.top_p.data && !params.top_k.values.data;
  LaunchShape shape = row_launch(params, rejects ? 2 : params.top_k.values.data ? 1.5f : 0.02f, gpu.device);
  if (rejects) drop_spare_warps(shape, params);
  params.are_probs ? launch<sample_kernel<true>>(gpu, shape, arguments)
                   : launch<sample_kernel<false>>(gpu, shape, arguments);
}

}  // namespace decodeops::sampling
