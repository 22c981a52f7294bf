// Finds a block's work from the router's ids.
//
// The rounds of the experts in use are laid end to end, each as long as it costs, and the blocks take equal
// stretches. Every block works that out for itself, which is quicker than a kernel that would do it for all.
#pragma once

#include "device/warp.cuh"
#include "gemv/experts_call.cuh"

namespace decodeops::gemv {

// The pairs of a pass, one for each column. Each warp keeps a copy, so no barrier is needed to make it.
class PairList {
 public:
  __device__ PairList(const ExpertCall& call, int warp)
      : list_(shared_address(dynamic_shared()) + call.lists_offset +
              warp * kMaxExpertColumns * sizeof(int16_t)) {}

  __device__ static int first_pair(const ExpertCall& call) {
    return blockIdx.y * (call.has_one_token() ? 1 : kPairsAtOnce);
  }

  // Counted from first_pair().
  __device__ int operator[](int column) const { return load_shared<int16_t>(list_ + 2 * column); }
  __device__ void set(int column, int pair) const { store_shared<int16_t>(list_ + 2 * column, pair); }

 private:
  const SharedAddress list_;
};

// All of a block's threads call everything here, and all get the same answers.
class Schedule {
 public:
  __device__ explicit Schedule(const ExpertCall& call) : call_(call) {}

  // Touches only shared memory.
  __device__ void prepare() const {
    for (int expert = threadIdx.x; expert < call_.batches; expert += blockDim.x) counts()[expert] = 0;
    __syncthreads();
  }

  __device__ void read_ids() {
    for (int first = threadIdx.x; first < pairs(); first += 2 * blockDim.x) {
      const int second = first + blockDim.x;
      PendingIndex pending[2];
      pending[0].fetch(call_.routing.ids, PairList::first_pair(call_) + first);
      if (second < pairs()) pending[1].fetch(call_.routing.ids, PairList::first_pair(call_) + second);
      count(first, pending[0].get());
      if (second < pairs()) count(second, pending[1].get());
    }
    __syncthreads();
    find_stretch();
  }

  // It has no rounds once the block's stretch is done.
  __device__ Pass next() {
    if (at_.columns_left == 0 && !next_expert(at_.pass)) return {};
    at_.pass.columns = min(at_.columns_left, call_.pass_columns.value);
    at_.columns_left -= at_.pass.columns;
    Progress& progress = parked();
    __syncwarp();
    if (lane_id() == 0) progress = at_;  // The pass needs the registers
    __syncwarp();
    return at_.pass;
  }

  // Lists the expert's next pairs. It is apart from next(), so that weights can be on their way meanwhile.
  __device__ void list_pairs(const Pass& pass, const PairList& list) const {
    Progress& progress = parked();
    for (int listed = 0, first = progress.next_pair; listed < pass.columns; first += kWarpSize) {
      const int pair = first + lane_id();
      const bool matches = pair < pairs() && experts()[pair] == pass.expert;
      const uint32_t votes = __ballot_sync(kAllLanes, matches);
      const int column = listed + __popc(votes & ((1u << lane_id()) - 1));
      if (matches && column < pass.columns) list.set(column, pair);
      listed += __popc(votes);
    }
    __syncwarp();
    if (lane_id() == 0) progress.next_pair = list[pass.columns - 1] + 1;
  }

  // After a pass and a barrier.
  __device__ void resume() { at_ = parked(); }

  // The blocks take turns to call visit(pair, whether its expert is here).
  template <class Visit>
  __device__ void for_each_pair(Visit visit) const {
#pragma unroll 1
    for (int pair = blockIdx.x; pair < pairs(); pair += call_.blocks.value)
      visit(PairList::first_pair(call_) + pair, experts()[pair] >= 0);
  }

 private:
  __device__ int pairs() const { return min(kPairsAtOnce, call_.pairs - PairList::first_pair(call_)); }
  __device__ unsigned* counts() const { return &at<unsigned>(dynamic_shared() + call_.counts_offset); }
  __device__ int16_t* experts() const { return &at<int16_t>(dynamic_shared() + call_.ids_offset); }

  __device__ Progress& parked() const {
    return (&at<Progress>(dynamic_shared() + call_.progress_offset))[warp_id()];
  }

  __device__ void count(int pair, int id) const {
    const int expert = call_.local_expert(id);
    experts()[pair] = static_cast<int16_t>(expert);
    if (expert >= 0) atomicAdd(&counts()[expert], 1u);
  }

  __device__ int round_cost(int expert) const {
    const int columns = expert < call_.batches ? counts()[expert] : 0;
    const int passes = call_.pass_columns.divide(columns + call_.pass_columns.value - 1);
    return passes * kPassCost + max(0, ceil_div(columns, 8) - passes) * call_.band_cost;
  }

  // Each lane sums a run of experts, which also tells in whose run the stretch begins.
  __device__ void find_stretch() {
    const int run = ceil_div(call_.batches, kWarpSize);
    int length = 0;
    for (int i = 0; i < run; ++i) length += round_cost(lane_id() * run + i) * call_.rounds;
    const int end = inclusive_sum(length), total = from_lane(end, kWarpSize - 1);
    // Whole rounds, so that all blocks finish together even if some are left with nothing.
    const int stretch = round_up(call_.blocks.divide(total + call_.blocks.value - 1), kPassCost);
    const int start = blockIdx.x * stretch;
    const int runs_before = min(kWarpSize - 1, __popc(__ballot_sync(kAllLanes, end <= start)));
    at_.next_expert = runs_before * run;
    at_.start = start - from_lane(end - length, runs_before);
    at_.end = start < total ? at_.start + stretch : 0;
  }

  // A round belongs to the stretch that it starts in.
  __device__ bool next_expert(Pass& pass) {
    while (at_.end > 0 && at_.next_expert < call_.batches) {
      const int costs = round_cost(at_.next_expert + lane_id()), ends = inclusive_sum(costs) * call_.rounds;
      const uint32_t reached = __ballot_sync(kAllLanes, costs > 0 && ends > at_.start);
      const int lane = min(kWarpSize - 1, __popc((reached - 1) & ~reached));
      const int cost = from_lane(costs, lane), passed = from_lane(ends, lane);
      pass.expert = at_.next_expert + lane;
      at_.next_expert += lane + 1, at_.start -= passed, at_.end -= passed;
      if (reached == 0) continue;
      const auto rounds_before = [&](int place) { return call_.rounds - max(0, -place) / cost; };
      pass.first_round = max(0, rounds_before(at_.start));
      pass.rounds = rounds_before(at_.end) - pass.first_round;
      if (pass.rounds <= 0) continue;
      at_.columns_left = from_lane(counts()[pass.expert], 0);
      at_.next_pair = 0;
      return true;
    }
    return false;
  }

  const ExpertCall& call_;
  Progress at_;
};

}  // namespace decodeops::gemv
