// Finds the pairs that chose a block's expert, straight from the router's ids.
#pragma once

#include "device/warp.cuh"
#include "gemv/experts/call.cuh"

namespace decodeops::gemv {

// The list is in shared memory, in any order: a column's place changes none of its bits.
class PairList {
 public:
  __device__ explicit PairList(const ExpertCall& call) : call_(call) {}

  __device__ int operator[](int place) const { return first_pair() + places()[place]; }

  __device__ int size() const {
    const unsigned found = from_lane(count(), 0);
    return found < kTaken ? static_cast<int>(found) : 0;
  }

  // Touches only shared memory. All of the block's threads call it, and then search().
  __device__ void prepare() const {
    if (threadIdx.x == 0) count() = 0;
    __syncthreads();
  }

  // Returns the block's expert, if the list is then not empty.
  __device__ int search() const {
    PendingIndex own;
    if (call_.has_row_per_pair) own.fetch(call_.routing.ids, blockIdx.y);
    const auto expert = [&] {
      return call_.has_row_per_pair ? call_.local_expert(own.get()) : int(blockIdx.y);
    };
#pragma unroll 1
    for (int first = threadIdx.x; first < pairs(); first += 2 * blockDim.x) {
      const int second = first + blockDim.x;
      PendingIndex ids[2];
      ids[0].fetch(call_.routing.ids, first_pair() + first);
      if (second < pairs()) ids[1].fetch(call_.routing.ids, first_pair() + second);
      if (expert() < 0) break;
      if (call_.local_expert(ids[0].get()) == expert()) add(first);
      if (second < pairs() && call_.local_expert(ids[1].get()) == expert()) add(second);
    }
    __syncthreads();
    return from_lane(expert(), 0);
  }

  // For the pairs whose experts are not here, which no other row of the grid writes.
  __device__ void settle_dropped_pairs() const {
#pragma unroll 1
    for (int first = blockIdx.x * blockDim.x + warp_id() * kWarpSize; first < pairs();
         first += gridDim.x * blockDim.x) {
      const int pair = first_pair() + first + lane_id();
      const bool exists = first + lane_id() < pairs();
      const bool is_dropped = exists && call_.local_expert(load_index(call_.routing.ids, pair)) < 0;
      if (!call_.routing.kept_pairs) {
        for (uint32_t left = __ballot_sync(kAllLanes, is_dropped); left != 0; left &= left - 1)
          write_zeros(first_pair() + first + __popc((left - 1) & ~left));
      } else if (exists) {
        call_.routing.kept_pairs[pair] = is_dropped ? -1 : pair;
      }
    }
  }

 private:
  // Marks the count of a row whose expert an earlier pair has chosen too, and so an earlier row serves.
  static constexpr unsigned kTaken = 1 << 16;

  __device__ static int first_pair() { return blockIdx.z * kPairsAtOnce; }
  __device__ int pairs() const { return min(kPairsAtOnce, call_.pairs - first_pair()); }
  __device__ unsigned& count() const { return at<unsigned>(dynamic_shared() + call_.list_offset); }
  __device__ int16_t* places() const { return &at<int16_t>(&count() + 1); }

  __device__ void add(int pair) const {
    const bool is_earlier = call_.has_row_per_pair && pair < static_cast<int>(blockIdx.y);
    places()[atomicAdd(&count(), is_earlier ? kTaken + 1 : 1) % kTaken] = static_cast<int16_t>(pair);
  }

  __device__ void write_zeros(int pair) const {
#pragma unroll 1
    for (int output = lane_id(); output < call_.outputs; output += kWarpSize)
      store_float(call_.out.data, int64_t{pair} * call_.outputs + output, call_.out.dtype, 0);
  }

  const ExpertCall& call_;
};

}  // namespace decodeops::gemv
