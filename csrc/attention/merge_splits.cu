// Attention's second kernel, which merges the requests that blocks have shared.
#include <algorithm>

#include "attention/result.cuh"
#include "attention/schedule.cuh"
#include "attention/splits.cuh"
#include "device/launch.cuh"

namespace decodeops::attention {
namespace {

constexpr int kMergeWarps = 4;
constexpr int kLoadsInFlight = 8;

__device__ const Partial kEmptyPart;

// A warp merges a slice of one output row. Its lanes take four columns each, and where the slice is narrow
// they form teams that take turns at the parts.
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

// The parts of the candidate request, or of the request that the candidate worker starts and hands on.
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
      const int count = call.by_request || first == candidate ? last - first + 1 : 0;
      return {from_lane(mine.request.q_begin, lane), from_lane(mine.request.q_len, lane),
              from_lane(count, lane), from_lane(first, lane)};
    }
    line.pass(mine, kWarpSize);
  }
  return {};
}

__global__ void __launch_bounds__(kMergeWarps* kWarpSize, 4)
    merge_splits_kernel(const __grid_constant__ MergeSplitsCall call) {
  let_next_kernel_start();
  const int candidate = call.blocks_per_candidate.divide(blockIdx.x), q_token = blockIdx.y;
  const int item = (blockIdx.x - candidate * call.blocks_per_candidate.value) * kMergeWarps + warp_id();
  const int head = call.slices.divide(item), team_size = 1 << call.team_size_log2;
  const int team = lane_id() >> call.team_size_log2, teams = kWarpSize >> call.team_size_log2;
  const int column = 4 * ((item - head * call.slices.value) * team_size + lane_id() % team_size);
  const bool writes = team == 0 && column < call.head_size;

  // The attention kernel lets this one start only after its own wait, so all inputs are final already.
  const int known_head = min(head, call.q_heads - 1);
  const PendingFloat v_scale(call.v_scale, call.group.divide(known_head)), sink(call.sinks, known_head);
  if (threadIdx.x < kWarpSize) {
    const Parts found = find_parts(call, candidate);
    if (threadIdx.x == 0) at<Parts>(dynamic_shared()) = found;
  } else {
    warm_parameters(call);
  }
  __syncthreads();
  const Parts parts = at<Parts>(dynamic_shared());
  if (parts.count <= 1 || q_token >= parts.q_len || head >= call.q_heads) {
    // Somebody must wait, or the next kernel could see this one finish before the attention kernel.
    if (blockIdx.x == 0 && blockIdx.y == 0) wait_for_prior_kernels();
    return;
  }
  const Destination to = {{call, parts.q_begin + q_token, head},
                          v_scale.get(call.v_scale, 1),
                          __fmul_rn(sink.get(call.sinks, 0), kLog2E),
                          0};

  Partial total;

#pragma unroll 1
  for (int first = 0; first < parts.positions(call); first += teams * kLoadsInFlight) {
    // Addresses first, so that only the loads are left for after the wait.
    const Softmax* softmaxes[kLoadsInFlight];
    const float4* values[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int slot = parts.slot(call, candidate, first + i * teams + team);
      const uint64_t row = static_cast<uint32_t>(call.partial_row(slot, q_token, head));
      const bool exists = slot >= 0 && column < call.head_size;
      softmaxes[i] = pinned(exists ? call.partial_softmax + row : &kEmptyPart.softmax);
      values[i] = pinned(
          exists ? &at<float4>(call.partial_values + row * static_cast<uint32_t>(call.head_size) + column)
                 : &kEmptyPart.values);
    }
    if (first == 0) wait_for_prior_kernels();
    Partial loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) loaded[i] = {*softmaxes[i], *values[i]};
    total.add(loaded);
  }
#pragma unroll 1
  for (int distance = team_size; distance < kWarpSize; distance *= 2) {
    const auto across = [&](float value) { return __shfl_xor_sync(kAllLanes, value, distance); };
    const float4 v = total.values;
    const Partial other[] = {{{across(total.softmax.max), across(total.softmax.sum)},
                              {across(v.x), across(v.y), across(v.z), across(v.w)}}};
    total.add(other);
  }
  if (writes) to.finish(call, column, total);
}

}  // namespace

void merge_splits(const DecodeCall& decode, const Gpu& gpu) {
  if (decode.requests == 0 || (decode.batch_invariant ? decode.slots_per_request : decode.workers.value) <= 1)
    return;
  MergeSplitsCall call;
  static_cast<DecodeCall&>(call) = decode;
  const int workers = call.workers.value;
  call.by_request = call.batch_invariant || call.requests <= std::min(workers, kWarpSize);
  const int candidates = call.by_request ? call.requests : workers - 1;

  // Enough teams to load all parts at once, as long as every warp can wait beside the attention kernel.
  const int most_parts = call.batch_invariant ? call.fixed_splits : workers;
  const auto slices = [&](int team_size_log2) { return ceil_div(call.head_size, 4 << team_size_log2); };
  const int64_t rows = int64_t{candidates} * call.q_heads * call.max_q_len;
  while (call.team_size_log2 > 1 && (kWarpSize >> call.team_size_log2) * kLoadsInFlight < most_parts &&
         (call.batch_invariant ||
          rows * slices(call.team_size_log2 - 1) <= kMergeWarps * gpu.device.multiprocessors)) {
    --call.team_size_log2;
  }
  call.slices = Divisor(slices(call.team_size_log2));
  call.blocks_per_candidate = Divisor(ceil_div(call.q_heads * call.slices.value, kMergeWarps));
  launch<merge_splits_kernel>(gpu,
                              {dim3(candidates * call.blocks_per_candidate.value, call.max_q_len),
                               kMergeWarps * kWarpSize, sizeof(Parts)},
                              call);
}

}  // namespace decodeops::attention
