// Attention's second kernel, which merges the requests that blocks have shared.
//
// Its blocks stand at the boundaries between workers. A request of n parts crosses n - 1 boundaries, whose
// blocks deal out its columns, so none reads more than two parts' worth. Under batch_invariant they stand at
// the query tokens instead.
#include <algorithm>

#include "attention/result.cuh"
#include "attention/schedule.cuh"
#include "attention/splits.cuh"
#include "device/launch.cuh"

namespace decodeops::attention {
namespace {

constexpr int kWarps = 4;
constexpr int kLoads = 8;  // Of four columns each, that a lane has in flight

// Read in place of a part that does not exist.
__device__ const struct {
  alignas(16) float values[4 * kFourStep];
  Softmax softmax;
} kEmptyPart = {};

// The partial results of some query tokens. Part p's first row is `first_row + p * step`, but for part 0.
struct Parts {
  int q_begin, q_len, count;
  int positions;  // In the sum, which under batch_invariant has one for each split, with keys or without
  int rotation;   // The position of part 0
  int rank;       // Of this block's post, among those that share the work
  int row_of_part_0, first_row, step;
};

// These two are run by a whole warp.
__device__ Parts parts_of_token(const DecodeCall& call, int token) {
#pragma unroll 1
  for (int first = call.q_indptr.data ? 0 : token; first < call.requests; first += kWarpSize) {
    const Request whole = load_request(call, min(first + lane_id(), call.requests - 1));
    const bool owns = uint32_t(token) - whole.q_begin < uint32_t(whole.q_len);
    const uint32_t owners = __ballot_sync(kAllLanes, owns);
    if (owners == 0) continue;
    const Request piece = whole.piece(call, owns ? call.piece_tokens.divide(token - whole.q_begin) : 0);
    const int lane = 31 - __clz(owners), row = call.partial_row(fixed_slot(call, 0, token), 0);
    return {token,
            1,
            from_lane(extent_of(call, piece).parts, lane),
            call.fixed_splits,
            from_lane(piece.first_tile(), lane) / kChunkTiles % call.fixed_splits,
            0,
            row,
            row,
            call.partial_row(fixed_slot(call, 1, 0), 0)};
  }
  return {};
}

__device__ Parts parts_after_worker(const DecodeCall& call, int worker) {
  for (Line line = Line::near_share(call, worker + 1); line.request < call.requests;) {
    const Placed mine = line.place(call);
    const int lane = __popc(__ballot_sync(kAllLanes, mine.end() <= (worker + 1) * line.share));
    if (lane < kWarpSize) {
      const uint32_t start = from_lane(mine.start, lane), grains = from_lane(mine.extent.grains, lane);
      const int first = start / line.share, last = (start + grains - 1) / line.share;
      const int count = first <= worker && worker < last ? last - first + 1 : 0;
      const auto row_of = [&](int worker, bool starts) {
        return call.partial_row(worker_slot(call, worker, starts), 0);
      };
      return {from_lane(mine.request.q_begin, lane),
              from_lane(mine.request.q_len, lane),
              count,
              count,
              0,
              worker - first,
              row_of(first, true),
              row_of(first, false),
              row_of(1, false)};
    }
    line.pass(mine, kWarpSize);
  }
  return {};
}

// A lane takes kFours groups of four columns of one row. Where it cannot load all their parts at once, the
// warp forms teams that take turns at the parts.
template <int kFours>
__device__ void merge(const DecodeCall& call, const Parts& parts) {
  constexpr int kPartsAtOnce = kLoads / kFours;
  const int teams_log2 = kFours > 1 ? 0 : min(4, 32 - __clz(unsigned(parts.positions - 1) / kPartsAtOnce));
  const int team_size = kWarpSize >> teams_log2, team = lane_id() >> (5 - teams_log2);
  const int lanes_log2 = 32 - __clz(unsigned(call.head_size - 1) / (4 * kFours));  // For a row
  const int items = parts.q_len * call.q_heads << lanes_log2;

  bool has_waited = false;
  const int posts = call.batch_invariant ? 1 : parts.count - 1;
  const int rank = (blockIdx.y * kWarps + warp_id()) * posts + parts.rank;
#pragma unroll 1
  for (int first = rank * team_size; first < items; first += posts * gridDim.y * kWarps * team_size) {
    const int item = first + (lane_id() & (team_size - 1)), row = min(item, items - 1) >> lanes_log2;
    const uint32_t lane = item & ((1 << lanes_log2) - 1),
                   column = lane / 8 * kFours * kFourStep + lane % 8 * 4;
    const bool exists = (item < items) & (column < uint32_t(call.head_size));
    const int q_token = call.heads.divide(row), head = row - q_token * call.q_heads;
    // The attention kernel lets this one start only after its own wait, so all inputs are final already.
    const PendingFloat v_scale(call.v_scale, call.group.divide(head)), sink(call.sinks, head);
    ResultRow to(call, parts.q_begin + q_token, head);
    to = {pinned(to.values), pinned(to.lse)};

    Partial<kFours> total;
    HeadTerms terms;
#pragma unroll 1
    for (int i = team;; i += kPartsAtOnce << teams_log2) {
      // Addresses first, so that only the loads are left for after the wait.
      const Softmax* softmaxes[kPartsAtOnce];
      const float* values[kPartsAtOnce];
#pragma unroll
      for (int j = 0; j < kPartsAtOnce; ++j) {
        const int position = i + (j << teams_log2);
        const int part = position - parts.rotation + (position < parts.rotation ? parts.positions : 0);
        const uint32_t partial =
            (part == 0 ? parts.row_of_part_0 : parts.first_row + part * parts.step) + row;
        const bool is_read = exists & (position < parts.positions) & (part < parts.count);
        const float* from = call.partial_values + column + uint64_t{partial} * uint32_t(call.head_size);
        softmaxes[j] = pinned(is_read ? call.partial_softmax + partial : &kEmptyPart.softmax);
        values[j] = pinned(is_read ? from : kEmptyPart.values);
      }
      if (!has_waited) wait_for_prior_kernels();  // Without a condition, ptxas would move it up
      has_waited = true;
      Partial<kFours> loaded[kPartsAtOnce];
#pragma unroll
      for (int j = 0; j < kPartsAtOnce; ++j) {
        loaded[j].softmax = *softmaxes[j];
#pragma unroll
        for (int k = 0; k < kFours; ++k) loaded[j].values[k] = at<float4>(values[j] + k * kFourStep);
      }
      terms.v_scale = v_scale.get(call.v_scale, 1),
      terms.sink = __fmul_rn(sink.get(call.sinks, -INFINITY), kLog2E);
      total.add(loaded);
      if (kFours > 1 || i - team + (kPartsAtOnce << teams_log2) >= parts.positions) break;
    }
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
__global__ void __maxnreg__(96) merge_splits_kernel(const __grid_constant__ DecodeCall call) {
  let_next_kernel_start();
  if (warp_id() == 0) {
    const Parts found =
        call.batch_invariant ? parts_of_token(call, blockIdx.x) : parts_after_worker(call, blockIdx.x);
    if (threadIdx.x == 0) at<Parts>(dynamic_shared()) = found;
  } else {
    warm_parameters(call);
  }
  __syncthreads();
  const Parts parts = at<Parts>(dynamic_shared());
  if (parts.count > 1) {
    const auto suits = [&](int fours) {
      return parts.positions * fours <= kLoads && call.head_size % (fours * kFourStep) == 0;
    };
    suits(4) ? merge<4>(call, parts) : suits(2) ? merge<2>(call, parts) : merge<1>(call, parts);
  }
  // Somebody must wait, or the next kernel could see this one finish before the attention kernel.
  if (blockIdx.x == 0 && blockIdx.y == 0) wait_for_prior_kernels();
}

}  // namespace

void merge_splits(const DecodeCall& call, const Gpu& gpu) {
  if (call.requests == 0 || !call.partial_values) return;
  const int posts = call.batch_invariant ? call.tokens : call.workers.value - 1;
  const int64_t floats = int64_t{call.q_heads} * call.head_size *
                         (call.batch_invariant ? call.fixed_splits : 2 * call.piece_tokens.value);
  // Enough blocks to load everything at once, within a few waves. Each scans the lengths, so a large batch
  // gets fewer.
  const int waves = call.requests <= kWarpSize || call.is_latent ? 8 : 4;
  const int64_t wanted = ceil_div<int64_t>(floats, kWarps * kWarpSize * kLoads * 4);
  const int blocks =
      static_cast<int>(std::clamp<int64_t>(waves * gpu.device.multiprocessors / posts, 1, wanted));
  launch<merge_splits_kernel>(gpu, {dim3(posts, blocks), kWarps * kWarpSize, sizeof(Parts)}, call);
}

}  // namespace decodeops::attention
