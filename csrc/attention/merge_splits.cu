// Attention's second kernel, which merges the requests that blocks have shared.
//
// Its blocks stand at the workers. A request of n parts has n workers, whose blocks deal out its columns, so
// none reads more than its own worker wrote. Under batch_invariant they stand at the query tokens instead.
#include <algorithm>

#include "attention/result.cuh"
#include "device/launch.cuh"

namespace decodeops::attention {
namespace {

constexpr int kWarps = 4;
constexpr int kLoads = 8;  // Of four columns each, that a lane has in flight

// The partial results of some query tokens. Part p's first row is `first_row + p * step`, but for part 0.
struct Parts {
  int q_begin, q_len, count;
  int positions;    // In the sum, where under batch_invariant each split has its own
  int rotation;     // The position of part 0
  int rank, ranks;  // Of this post, among those that share the work
  int row_of_part_0, first_row, step;
};

// By a whole warp.
__device__ Parts parts_of_token(const DecodeCall& call, int token) {
#pragma unroll 1
  for (int first = call.q_indptr.data ? 0 : token; first < call.requests; first += kWarpSize) {
    const Request whole = load_request(call, min(first + lane_id(), call.requests - 1));
    const bool owns = uint32_t(token) - whole.q_begin < uint32_t(whole.q_len);
    const uint32_t owners = __ballot_sync(kAllLanes, owns);
    if (owners == 0) continue;
    const Request piece = whole.piece(call, owns ? call.piece_tokens.divide(token - whole.q_begin) : 0);
    const int lane = 31 - __clz(owners), row = call.partial_row(token, 0);
    const int count = from_lane(extent_of(call, piece).parts, lane);
    const int rotation = from_lane(piece.first_tile(), lane) / kChunkTiles % call.fixed_splits;
    return {token, 1,   count, min(rotation + count, call.fixed_splits), rotation, 0,
            1,     row, row,   call.partial_row(call.tokens, 0)};
  }
  return {};
}

// The attention kernel has fenced its notes before letting this one start. Many blocks read the same few
// lines of L2, so each should take as few loads as it can.
__device__ Parts parts_of_worker(const DecodeCall& call, int worker, int slot) {
  const auto* words = reinterpret_cast<const int4*>(call.split_requests + 2 * worker + slot);
  const int4 four = __ldcg(words);
  const SplitRequest split = {four.x, four.y, four.z, four.w, __ldcg(&words[1].x)};
  if (split.grains == 0) return {};
  const auto worker_before = [&](uint32_t end) -> int {
    return (uint64_t{end} * gridDim.x - 1) / uint32_t(split.line_length);
  };
  const auto row_of = [&](int worker, bool starts) {
    return call.partial_row(worker_slot(call, worker, starts), 0);
  };
  const int first = worker_before(split.start + 1),
            count = worker_before(split.start + split.grains) - first + 1;
  return {split.q_begin,       split.q_len,          count,           count, 0, worker - first, count,
          row_of(first, true), row_of(first, false), row_of(1, false)};
}

// A lane takes kFours groups of four columns of one row. Where it cannot load all their parts at once, the
// warp forms teams, each of which takes a run of them.
template <int kFours>
__device__ void merge(const DecodeCall& call, const Parts& parts, int warp, int warps) {
  constexpr int kPartsAtOnce = kLoads / kFours;
  const int teams_log2 = kFours > 1 ? 0 : 32 - __clz(unsigned(parts.positions - 1) / kPartsAtOnce);
  const int team_size = kWarpSize >> teams_log2, team = lane_id() >> (5 - teams_log2);
  const int lanes_log2 = 32 - __clz(unsigned(call.head_size - 1) / (4 * kFours));  // For a row
  const int items = parts.q_len * call.q_heads << lanes_log2;
  uint32_t first_rows[kPartsAtOnce];
#pragma unroll
  for (int j = 0; j < kPartsAtOnce; ++j) {
    const int position = team * kPartsAtOnce + j;
    const int part = position - parts.rotation + (position < parts.rotation ? call.fixed_splits : 0);
    const bool exists = (position < parts.positions) & (part < parts.count);
    first_rows[j] = pinned(!exists     ? ~0u
                           : part == 0 ? parts.row_of_part_0
                                       : parts.first_row + part * parts.step);
  }

  bool has_waited = false;
#pragma unroll 1
  for (int first = (warp * parts.ranks + parts.rank) * team_size; first < items;
       first += warps * parts.ranks * team_size) {
    const int item = first + (lane_id() & (team_size - 1)), row = min(item, items - 1) >> lanes_log2;
    const uint32_t lane = item & ((1 << lanes_log2) - 1),
                   column = lane / 8 * kFours * kFourStep + lane % 8 * 4;
    const bool exists = (item < items) & (column < uint32_t(call.head_size));
    const int q_token = call.heads.divide(row), head = row - q_token * call.q_heads;
    // The attention kernel lets this one start only after its own wait, so all inputs are final already.
    const PendingFloat v_scale(call.v_scale, call.group.divide(head)), sink(call.sinks, head);
    ResultRow to(call, parts.q_begin + q_token, head);
    to.values = pinned(to.values), to.lse = pinned(to.lse);

    // Addresses first, so that little but the loads is left for after the wait.
    const Softmax* const softmaxes = pinned(call.partial_softmax + row);
    const float* const values =
        pinned(call.partial_values + uint64_t(row) * uint32_t(call.head_size) + (exists ? column : 0));
    Partial<kFours> loaded[kPartsAtOnce], total;
    if (!has_waited) wait_for_prior_kernels();  // Without a condition, ptxas would move it up
    has_waited = true;
#pragma unroll
    for (int j = 0; j < kPartsAtOnce; ++j) {
      const uint32_t first_row = pinned(first_rows[j]);  // Or its multiples would stay in registers
      if (first_row == ~0u) continue;
      loaded[j].softmax = softmaxes[first_row];
#pragma unroll
      for (int k = 0; k < kFours; ++k)
        loaded[j].values[k] =
            at<float4>(values + uint64_t{first_row} * uint32_t(call.head_size) + k * kFourStep);
    }
    const HeadTerms terms = {0, 0, v_scale.get(call.v_scale, 1),
                             __fmul_rn(sink.get(call.sinks, -INFINITY), kLog2E)};
    total.add(loaded);
    if constexpr (kFours == 1) {
#pragma unroll 1
      for (int distance = team_size; distance < kWarpSize; distance *= 2) {
        const auto across = [=](float value) { return __shfl_xor_sync(kAllLanes, value, distance); };
        const float4 v = total.values[0];
        const Partial<1> other[] = {{{across(total.softmax.reference), across(total.softmax.sum)},
                                     {{across(v.x), across(v.y), across(v.z), across(v.w)}}}};
        total.add(other);
      }
    }
    if (exists && team == 0) to.finish(call, terms, total, column);
  }
}

// With so few registers, a block can wait beside most of the attention kernels.
__global__ void __maxnreg__(88) merge_splits_kernel(const __grid_constant__ DecodeCall call) {
  let_next_kernel_start();
  Parts* const found = &at<Parts>(dynamic_shared());
  if (warp_id() > 0) {
    warm_parameters(call);
  } else if (call.batch_invariant) {
    const Parts parts = parts_of_token(call, blockIdx.x);
    if (lane_id() == 0) found[0] = parts, found[1] = {};
  } else if (lane_id() < 2) {
    found[lane_id()] = parts_of_worker(call, blockIdx.x, lane_id());
  }
  __syncthreads();
  // With two requests, every other warp takes the second.
  const bool has_both = found[0].count > 0 && found[1].count > 0;
  const Parts parts = found[has_both ? warp_id() % 2 : found[1].count > 0];
  const int warp = (blockIdx.y * kWarps + warp_id()) >> has_both, warps = gridDim.y * kWarps >> has_both;
  const auto suits = [&](int fours) {
    return parts.positions * fours <= kLoads && call.head_size % (fours * kFourStep) == 0;
  };
  if (parts.count > 1)
    suits(4)   ? merge<4>(call, parts, warp, warps)
    : suits(2) ? merge<2>(call, parts, warp, warps)
               : merge<1>(call, parts, warp, warps);
  // Somebody must wait, or the next kernel could see this one finish before the attention kernel.
  if (blockIdx.x == 0 && blockIdx.y == 0) wait_for_prior_kernels();
}

}  // namespace

void merge_splits(const DecodeCall& call, const Gpu& gpu) {
  if (call.requests == 0 || !call.partial_values) return;
  const int posts = call.batch_invariant ? call.tokens : call.workers.value;
  const int64_t floats =
      int64_t{call.q_heads} * call.head_size *
      (call.batch_invariant ? call.fixed_splits : (call.requests > 1 ? 3 : 1) * call.piece_tokens.value);
  // Enough blocks to load everything at once, but no more than five to a multiprocessor.
  const int64_t wanted = ceil_div<int64_t>(floats, kWarps * kWarpSize * kLoads * 4);
  const auto blocks = unsigned(std::clamp<int64_t>(5 * gpu.device.multiprocessors / posts, 1, wanted));
  launch<merge_splits_kernel>(gpu, {dim3(posts, blocks), kWarps * kWarpSize, 2 * sizeof(Parts)}, call);
}

}  // namespace decodeops::attention
