// sample: the winner of a race among the kept tokens. See docs/sampling-kernel.md.
#include "sampling/filters.cuh"
#include "sampling/race.cuh"

namespace decodeops::sampling {
namespace {

// Rejection takes 1 + ln(1 / p) rounds on average, and a batch waits for its unluckiest row.
constexpr float kLeastRejectionTopP = 0.4f;
constexpr int kMaxRejectionRounds = 8;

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
  if (kept.list.entry >= kept.floor) {
    const uint32_t index = index_of(kept.list.entry);
    const auto quad = bits_as<uint4>(random_bits(settings, index / kQuadSize));
    const uint32_t bits = index & 2 ? (index & 1 ? quad.w : quad.z) : (index & 1 ? quad.y : quad.x);
    mine = rank_of(log2_speed(weights.log2_weight(value_of(kept.list.entry)), bits), index);
  }
  return index_of(cluster.best_in_block(mine));
}

// The fastest token from `floor` up. The tiles' finalists run first, and then the whole of any tile whose
// runner-up might beat their winner.
__device__ int race_row(Cluster& cluster, const Row& row, Rank floor, const Weights& weights,
                        const Settings& settings) {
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
  // NaN, from a tile of no weight that has not raced, loses every comparison.
  const auto runner_up = [&](const Summary& summary) {
    return summary.runner_up + weights.log2_weight(summary.best) + 2 * weights.tolerance();
  };

  float threat = -INFINITY;
  row.for_each_summary([&](const Summary& summary, int) {
    if (summary.best < value_of(floor)) return;
    race_quad(summary.finalist);
    threat = fmaxf(threat, runner_up(summary));
  });
  fastest = cluster.best_in_block(fastest, threat);
  const float to_beat = value_of(fastest);
  if (threat < to_beat) return index_of(fastest);

  row.for_each_tile(
      [&](const Summary& summary) {
        return summary.best >= value_of(floor) && runner_up(summary) >= to_beat;
      },
      [&](int tile) {
#pragma unroll 1
        for (int i = 0; i < kLaneQuads; ++i) race_quad(lane_quad(tile, i));
      });
  return index_of(cluster.best(fastest));
}

enum class Verdict { kept, dropped, too_close };

// Top-p keeps a token if those above it, from rank `next` up, hold less than p of the row's weight. Sums of
// floats settle that, unless it is so close that the exact masses might say otherwise.
__device__ Verdict test_top_p(Cluster& cluster, const Row& row, Rank next, const Weights& weights,
                              const float& top_p) {
  float above = 0, total = 0;
  row.for_each_tile(
      [&](const Summary& summary) {
        if (summary.best >= value_of(lowest_possible(weights.are_probs())))
          total += summary.weight * weights.weight(summary.best);
        return summary.best >= value_of(next);
      },
      [&](int number) {
        Tile tile = row.load_tile(number);
        float of_tile = 0;
#pragma unroll
        for (int i = 0; i < kLaneTokens; ++i) {
          const float weight = weights.weight(tile.value[i]);
          if (reaches(tile.value[i], tile.index(i), next)) of_tile += weight;
        }
        above += of_tile;
      });
  const float2 sums = cluster.sum(float2{above, total});
  const float excess = sums.x - top_p * sums.y;
  // Each token adds the rounding of its mass, and its part in that of a thread's sums.
  const float doubt = (fast_exp2(3 * weights.tolerance()) - 1 + 0x1p-34f * row.size()) * sums.y;
  return excess < -doubt ? Verdict::kept : excess > doubt ? Verdict::dropped : Verdict::too_close;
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

  // A token that beats more rivals than it has to, and is itself kept, is the winner. So the floor of top-p
  // need only be raised until that happens: past each winner that fails, or else by the search.
  const auto race_from = [&](Rank floor) {
    return race_row(cluster, row, max(floor, min_p_floor(weights, settings.min_p)), weights, settings);
  };
  Rank floor = kept.floor;
  const bool suits_rejection = settings.top_k == 0 && settings.top_p >= kLeastRejectionTopP;
#pragma unroll 1
  for (int rounds_left = suits_rejection ? kMaxRejectionRounds : 0;; --rounds_left) {
    if (rounds_left == 0 && settings.top_p < 1) {
      const Rank lowest = settings.top_k == 0 ? lowest_possible(kFromProbs) : floor;
      auto search = bracket_top_p(cluster, row, lowest, best, weights, settings.top_p);
      const int winner = race_from(search.low);
      if (rank_of(row[winner], winner) >= search.high) return winner;
      floor = finish_top_p(cluster, search, weights).floor;
    }
    const int winner = race_from(floor);
    if (rounds_left == 0 || settings.top_p == 1) return winner;
    floor = rank_of(row[winner], winner) + 1;
    const Verdict verdict = test_top_p(cluster, row, floor, weights, settings.top_p);
    if (verdict == Verdict::kept) return winner;
    if (verdict == Verdict::too_close) rounds_left = 1;
  }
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
  const LaunchShape shape = row_launch(params, gpu.device);
  params.are_probs ? launch<sample_kernel<true>>(gpu, shape, arguments)
                   : launch<sample_kernel<false>>(gpu, shape, arguments);
}

}  // namespace decodeops::sampling
