// Top-k, top-p and min-p. Each keeps the tokens from some rank up, so each comes down to finding that rank.
#pragma once

#include "sampling/search.cuh"
#include "sampling/weights.cuh"

namespace decodeops::sampling {

// What the threads' best tokens tell of the row.
struct Survey {
  Rank best;
  Rank top_k_floor;  // At least k tokens reach it, unless it is 0
};

// The k-th best of some groups' best tokens is a floor for the top k, and with twice k groups or more, few
// others reach it.
__device__ inline Survey survey(Team& team, Rank own_best, int top_k) {
  int groups_per_block = kWarpSize;
  const auto groups = [&] { return groups_per_block * Team::blocks(); };
  while (groups() < 2 * top_k && 2 * groups() <= Team::block_size()) groups_per_block *= 2;
  if (top_k <= 1 || top_k > groups()) {
    const Rank best = team.best(own_best);
    return {best, top_k == 1 ? best : 0};
  }

  const int thread = threadIdx.x;
  Board& bests = team.share(own_best);
  if (thread < groups_per_block) {
#pragma unroll 8
    for (int member = thread; member < Team::block_size(); member += groups_per_block) {
      own_best = max(own_best, bests[member]);
    }
    team.outbox()[thread] = own_best;
  }
  team.post();
  const Rank entry = thread < groups()
                         ? team.read(thread >> __popc(groups_per_block - 1), thread & (groups_per_block - 1))
                         : 0;
  Board& sorted = team.share(team.sort(entry, groups()));
  return {sorted[0], sorted[top_k - 1]};
}

// The tokens that are kept so far: those from `floor` up.
struct Kept {
  Rank floor;
  Amount mass = 0;  // Or 0 if it is not known
  List list;        // All of them and maybe more, or else empty

  __device__ bool is_listed() const { return list.size > 0; }

  __device__ void raise_floor(Rank rank) {
    if (rank > floor) floor = rank, mass = 0;
  }
};

__device__ inline Kept apply_top_k(Team& team, const Row& row, const Survey& survey, int top_k,
                                   bool are_probs) {
  const Rank lowest = lowest_possible(are_probs);
  if (top_k == 0) return {lowest};
  const auto one = [](float) { return Amount{1}; };
  Search search(team, row, one, are_probs, max(survey.top_k_floor, lowest), survey.best, top_k);
  const List list = search.finish();
  const Rank floor = team.share(list.entry)[min(static_cast<int>(search.remaining), list.size) - 1];
  return {floor, 0, search.passed == 0 ? list : List{}};
}

// The mass that top-p must reach. The best token is always kept.
__device__ inline Amount top_p_of(Amount total, float top_p) {
  return max(Amount{1}, min(total, static_cast<Amount>(ceil(top_p * static_cast<double>(total)))));
}

// Keeps a list's tokens from `floor` up until their mass reaches the goal.
template <class Goal>
__device__ inline Kept cut_list(Team& team, const List& list, Rank floor, const Weights& weights,
                                Goal goal_of) {
  const Crossing crossing =
      team.cross_in_block(list.entry >= floor ? weights.mass(value_of(list.entry)) : 0, goal_of);
  return {team.share(list.entry)[crossing.slot], crossing.through, list};
}

__device__ inline Kept apply_top_p_to_list(Team& team, const Kept& kept, const Weights& weights,
                                           float top_p) {
  return cut_list(team, kept.list, kept.floor, weights, [&](Amount total) { return top_p_of(total, top_p); });
}

// Top-p on tokens that are not listed comes in two steps, since a draw seldom needs the second. `top_p`
// is a reference so that it holds no register during the pass.
__device__ inline auto bracket_top_p(Team& team, const Row& row, Rank floor, Rank best,
                                     const Weights& weights, const float& top_p) {
  const auto mass = [&weights](float value) { return weights.mass(value); };
  Search search(team, row, mass, weights.are_probs(), floor, best);
  // Even a whole row of tokens this light would weigh too little to hold the crossing.
  const float horizon = weights.value_at(__fdividef(1 - top_p, row.size()));
  search.narrow(horizon, [&](Amount total) { return top_p_of(total, top_p); });
  return search;
}

template <class Measure>
__device__ inline Kept finish_top_p(Team& team, Search<Measure>& search, const Weights& weights) {
  const List list = search.finish();
  const Kept rest = cut_list(team, list, search.low, weights, [&](Amount) { return search.remaining; });
  return {rest.floor, search.passed + rest.mass};
}

__device__ inline Rank min_p_floor(const Weights& weights, float min_p) {
  return min_p > 0 ? floor_of(weights.value_at(min_p)) : 0;
}

}  // namespace decodeops::sampling
