// What the merge kernels share: finding the partial results of a request that several workers have computed.
#pragma once

#include "attention/result.cuh"
#include "attention/schedule.cuh"

namespace decodeops::attention {

constexpr int kMergeWarps = 4;

// What the launcher chooses for merge_splits. The other merge keeps these defaults.
struct MergeSplitsCall : DecodeCall {
  bool by_request = false;  // Whether the grid goes over the requests, rather than over the workers
  int team_size_log2 = 5;
  Divisor slices;  // Of a row
  Divisor blocks_per_candidate;
};

// The partial results of one request.
struct Parts {
  int q_begin = 0, q_len = 0;
  int count = 0;
  int origin = 0;  // The worker that has the first part, or under batch_invariant the split that has it

  __device__ int positions(const DecodeCall& call) const {
    return call.batch_invariant ? call.fixed_splits : count;
  }

  // The slot that comes i-th in the sum, or -1 where a split has no keys.
  __device__ int slot(const DecodeCall& call, int request, int i) const {
    if (i >= positions(call)) return -1;
    if (!call.batch_invariant) return worker_slot(origin + i, i == 0);
    const int part = i < origin ? i - origin + call.fixed_splits : i - origin;
    return part < count ? request * call.slots_per_request + part : -1;
  }
};

// The parts of the candidate request, or of the request that the candidate worker hands on. Unless
// kEveryWorker, only the worker that starts a request finds any.
template <bool kEveryWorker>
__device__ Parts find_parts(const MergeSplitsCall& call, int candidate) {
  if (call.batch_invariant) {
    const Request request = load_request(call, candidate);
    return {request.q_begin, request.q_len, extent_of(call, request).parts,
            request.first_tile() / kChunkTiles % call.fixed_splits};
  }
  for (Line line = Line::near_share(call, candidate + 1); line.request < call.requests;) {
    const Placed mine = line.place(call);
    const int handover = (candidate + 1) * line.share;
    const int lane = call.by_request ? candidate : __popc(__ballot_sync(kAllLanes, mine.end() <= handover));
    if (lane < kWarpSize) {
      const int first = mine.start / line.share, last = (mine.start + mine.extent.tiles - 1) / line.share;
      const bool finds =
          kEveryWorker ? first <= candidate && candidate < last : call.by_request || first == candidate;
      const int count = finds ? last - first + 1 : 0;
      return {from_lane(mine.request.q_begin, lane), from_lane(mine.request.q_len, lane),
              from_lane(count, lane), from_lane(first, lane)};
    }
    line.pass(mine, kWarpSize);
  }
  return {};
}

template <bool kEveryWorker>
__device__ Parts block_finds_parts(const MergeSplitsCall& call, int candidate) {
  if (threadIdx.x < kWarpSize) {
    const Parts found = find_parts<kEveryWorker>(call, candidate);
    if (threadIdx.x == 0) at<Parts>(dynamic_shared()) = found;
  } else {
    warm_parameters(call);
  }
  __syncthreads();
  return at<Parts>(dynamic_shared());
}

// Somebody must wait, or the next kernel could see this one finish before the attention kernel.
__device__ inline void leave_without_work() {
  if (blockIdx.x == 0 && blockIdx.y == 0) wait_for_prior_kernels();
}

// Calls combine(other) until the teams have all met, where other(x) is the x of a lane in another team.
template <class Combine>
__device__ void across_teams(int team_size, Combine combine) {
#pragma unroll 1
  for (int distance = team_size; distance < kWarpSize; distance *= 2)
    combine([=](float value) { return __shfl_xor_sync(kAllLanes, value, distance); });
}

}  // namespace decodeops::attention
