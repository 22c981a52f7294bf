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
__device__ void leave_without_work() {
  if (blockIdx.x == 0 && blockIdx.y == 0) wait_for_prior_kernels();
}

__device__ void add_other_team(Partial& total, int distance) {
  const auto across = [&](float value) { return __shfl_xor_sync(kAllLanes, value, distance); };
  const float4 v = total.values;
  const Partial other[] = {{{across(total.softmax.max), across(total.softmax.sum)},
                            {across(v.x), across(v.y), across(v.z), across(v.w)}}};
  total.add(other);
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
  const Parts parts = block_finds_parts<false>(call, candidate);
  if (parts.count <= 1 || q_token >= parts.q_len || head >= call.q_heads) return leave_without_work();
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
  for (int distance = team_size; distance < kWarpSize; distance *= 2) add_other_team(total, distance);
  if (writes) to.finish(call, column, total);
}

// For rows of latents, whose partial results are too large for a warp to each slice: most of those warps
// could not wait beside the attention kernel. Here a block stands at each boundary between two workers. A
// request of n parts crosses n - 1 boundaries, and their blocks deal out its slices, so none has more than
// two parts' bytes to read.
constexpr int kLatentLoads = 4;  // A lane loads this many columns of four, from this many parts, at once

__global__ void __launch_bounds__(kMergeWarps* kWarpSize, 4)
    merge_latents_kernel(const __grid_constant__ MergeSplitsCall call) {
  let_next_kernel_start();
  const PendingFloat pending_scale(call.v_scale, 0);
  const Parts parts = block_finds_parts<true>(call, blockIdx.x);
  if (parts.count == 0) return leave_without_work();
  const float v_scale = pending_scale.get(call.v_scale, 1);

  // A row has as many slices as there are teams.
  static_assert(kLatentSize == 4 * kLatentLoads * kWarpSize);
  const int teams_log2 = min(5, 32 - __clz((parts.count - 1) / kLatentLoads));
  const int teams = 1 << teams_log2, team_size = kWarpSize >> teams_log2,
            team = lane_id() >> (5 - teams_log2);
  const int warps = (parts.count - 1) * gridDim.y * kMergeWarps;
  const int warp = (warp_id() * gridDim.y + blockIdx.y) * (parts.count - 1) + blockIdx.x - parts.origin;
  wait_for_prior_kernels();

#pragma unroll 1
  for (int item = warp; item < parts.q_len * call.q_heads * teams; item += warps) {
    const int row = item >> teams_log2;
    const int column = 4 * ((item & (teams - 1)) * kLatentLoads * team_size + (lane_id() & (team_size - 1)));
    Partial totals[kLatentLoads];
#pragma unroll 1
    for (int first = 0; first < parts.count; first += teams * kLatentLoads) {
      Partial loaded[kLatentLoads][kLatentLoads];
#pragma unroll
      for (int i = 0; i < kLatentLoads; ++i) {
        const int part = first + i * teams + team;
        if (part >= parts.count) continue;
        const int64_t partial = call.partial_row(worker_slot(parts.origin + part, part == 0), 0, 0) + row;
        const Softmax softmax = call.partial_softmax[partial];
        const auto* values = &at<float4>(call.partial_values + partial * kLatentSize + column);
#pragma unroll
        for (int j = 0; j < kLatentLoads; ++j) loaded[j][i] = {softmax, values[j * team_size]};
      }
#pragma unroll
      for (int j = 0; j < kLatentLoads; ++j) totals[j].add(loaded[j]);
    }
#pragma unroll 1
    for (int distance = team_size; distance < kWarpSize; distance *= 2) {
#pragma unroll
      for (Partial& total : totals) add_other_team(total, distance);
    }
    if (team != 0) continue;
    const int q_token = call.group.divide(row);
    const ResultRow result(call, parts.q_begin + q_token, row - q_token * call.q_heads);
    const float factor = normaliser(totals[0].softmax, v_scale),
                log_sum = log_sum_of(call, totals[0].softmax);
#pragma unroll
    for (int j = 0; j < kLatentLoads; ++j) {
      totals[j].scale_values(factor);
      result.store(call, column + 4 * j * team_size, totals[j].values, log_sum);
    }
  }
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

void merge_latent_splits(const DecodeCall& decode, const Gpu& gpu) {
  constexpr int kRowsPerBlock = 16;
  const int rows = decode.q_heads * decode.max_q_len;
  const bool is_small = int64_t{decode.requests} * rows <= gpu.device.multiprocessors;
  if (decode.batch_invariant || decode.workers.value == 1 || is_small) return merge_splits(decode, gpu);
  MergeSplitsCall call;
  static_cast<DecodeCall&>(call) = decode;
  const dim3 grid(call.workers.value - 1, ceil_div(rows, kRowsPerBlock));
  launch<merge_latents_kernel>(gpu, {grid, kMergeWarps * kWarpSize, sizeof(Parts)}, call);
}

}  // namespace decodeops::attention
