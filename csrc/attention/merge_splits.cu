// Attention's second kernel, which merges the requests that blocks have shared.
#include <algorithm>

#include "attention/parts.cuh"
#include "attention/splits.cuh"
#include "device/launch.cuh"

namespace decodeops::attention {
namespace {

constexpr int kLoadsInFlight = 8;

__device__ const Partial kEmptyPart;

// A warp merges a slice of one output row. Its lanes take four columns each, and where the slice is narrow
// they form teams that take turns at the parts.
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
  across_teams(team_size, [&](auto across) {
    const float4 v = total.values;
    const Partial other[] = {{{across(total.softmax.max), across(total.softmax.sum)},
                              {across(v.x), across(v.y), across(v.z), across(v.w)}}};
    total.add(other);
  });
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
