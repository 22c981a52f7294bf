// Top-k, top-p and min-p. Each keeps the tokens from some rank up, so each comes down to finding that rank.
#pragma once

#include "sampling/search.cuh"
#include "sampling/weights.cuh"

namespace decodeops::sampling {

// The k-th best of some groups' best values is a floor for the top k, and with twice k groups or more, few
// other tokens reach it. Returns 0 if the groups are too few.
__device__ inline Rank top_k_floor(Cluster& cluster, const Row& row, int top_k) {
  if (top_k > kSlots) return 0;
  int groups = kWarpSize;
  while (groups < 2 * top_k && groups < kSlots) groups *= 2;

  // All threads load, and if they outnumber the groups their values are folded afterwards.
  const int parts = max(groups, Cluster::block_size());
  auto* bests = staging_area();
  for_each_slot(parts, [&](int part) { bests[part] = row.best_of_group(part, parts); });
  __syncthreads();
  cluster.sort(groups, [&](int group) {
    float best = -INFINITY;
#pragma unroll 4
    for (int part = group; part < parts; part += groups) best = fmaxf(best, bests[part]);
    return rank_of(best, group);
  });
  return floor_of(value_of(Cluster::list()[top_k - 1]));
}

// The tokens that are kept so far: those from `floor` up.
struct Kept {
  Rank floor;
  Amount mass = 0;  // Or 0 if it is not known
  int listed = 0;   // The size of the list, if it has all of them and maybe more

  __device__ bool is_listed() const { return listed > 0; }

  __device__ void raise_floor(Rank rank) {
    if (rank > floor) floor = rank, mass = 0;
  }
};

__device__ inline Kept apply_top_k(Cluster& cluster, const Row& row, Rank best, int top_k, bool are_probs) {
  const Rank lowest = lowest_possible(are_probs);
  if (top_k == 0) return {lowest};
  const auto one = [](float) { return Amount{1}; };
  Search search(cluster, row, one, are_probs, max(top_k_floor(cluster, row, top_k), lowest), best, top_k);
  search.is_crowded = top_k > kSlots;
  const int size = search.finish();
  return {Cluster::list()[min(static_cast<int>(search.remaining), size) - 1], 0,
          search.passed == 0 ? size : 0};
}

// The mass that top-p must reach. The best token is always kept.
__device__ inline Amount top_p_of(Amount total, float top_p) {
  return max(Amount{1}, min(total, static_cast<Amount>(ceil(top_p * static_cast<double>(total)))));
}

__device__ inline Amount listed_mass(int slot, Rank floor, const Weights& weights) {
  const Rank entry = Cluster::list()[slot];
  return entry >= floor ? weights.mass(value_of(entry)) : 0;
}

// Keeps the list's tokens from `floor` up until their mass reaches the goal.
template <class Goal>
__device__ inline Kept cut_list(Cluster& cluster, int size, Rank floor, const Weights& weights,
                                Goal goal_of) {
  const Crossing crossing =
      cluster.cross_in_block(size, [&](int slot) { return listed_mass(slot, floor, weights); }, goal_of);
  return {Cluster::list()[crossing.slot], crossing.through, size};
}

__device__ inline Kept apply_top_p_to_list(Cluster& cluster, const Kept& kept, const Weights& weights,
                                           float top_p) {
  return cut_list(cluster, kept.listed, kept.floor, weights,
                  [&](Amount total) { return top_p_of(total, top_p); });
}

// Top-p on tokens that are not listed comes in two steps, since a draw seldom needs the second. `top_p`
// is a reference so that it holds no register during the pass.
__device__ inline auto bracket_top_p(Cluster& cluster, const Row& row, Rank floor, Rank best,
                                     const Weights& weights, const float& top_p) {
  const auto mass = [&weights](float value) { return weights.mass(value); };
  Search search(cluster, row, mass, weights.are_probs(), floor, best);
  // Even a whole row of tokens this light would weigh too little to hold the crossing.
  const float horizon = weights.value_at(__fdividef(1 - top_p, row.size()));
  search.narrow(horizon, [&](Amount total) { return top_p_of(total, top_p); });
  return search;
}

template <class Measure>
__device__ inline Kept finish_top_p(Cluster& cluster, Search<Measure>& search, const Weights& weights) {
  const int size = search.finish();
  const Kept rest = cut_list(cluster, size, search.low, weights, [&](Amount) { return search.remaining; });
  return {rest.floor, search.passed + rest.mass};
}

__device__ inline Rank min_p_floor(const Weights& weights, float min_p) {
  return min_p > 0 ? floor_of(weights.value_at(min_p)) : 0;
}

}  // namespace decodeops::sampling
