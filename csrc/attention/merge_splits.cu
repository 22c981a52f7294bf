// Attention's second kernel, which merges the requests that blocks have shared.
//
// Its blocks stand at the workers. A request of n parts has n workers, whose blocks deal out its columns, so
// none reads more than its own worker wrote. Under batch_invariant they stand at the query tokens instead.
#include <algorithm>

#include "attention/result.cuh"
#include "attention/schedule.cuh"
#include "attention/splits.cuh"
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
    const int lane = 31 - __clz(owners), row = call.partial_row(fixed_slot(call, 0, token), 0);
    const int count = from_lane(extent_of(call, piece).parts, lane);
    const int rotation = from_lane(piece.first_tile(), lane) / kChunkTiles % call.fixed_splits;
    return {token, 1,   count, min(rotation + count, call.fixed_splits),   rotation, 0,
            1,     row, row,   call.partial_row(fixed_slot(call, 1, 0), 0)};
  }
  return {};
}

// A worker's two split requests, a word to a lane. They are written before this kernel is let start, and so
// are nearly always there before its wait. But that is only a guess, which must be safe to follow and is
// checked.
class SplitNotes {
 public:
  __device__ explicit SplitNotes(const DecodeCall& call) : call_(call), guess_(read()) {}

  __device__ bool has(int which) const { return word(which, offsetof(SplitRequest, grains)) != 0; }

  __device__ Parts parts(int which) const {
    if (!has(which)) return {};
    const uint32_t start = word(which, offsetof(SplitRequest, start)),
                   q_len = word(which, offsetof(SplitRequest, q_len));
    const uint32_t length = max(1u, word(which, offsetof(SplitRequest, line_length))), worker = blockIdx.x;
    const auto worker_before = [&](uint32_t end) -> uint32_t {
      return (uint64_t{end} * gridDim.x - 1) / length;
    };
    const uint32_t first = worker_before(start + 1),
                   last = worker_before(start + word(which, offsetof(SplitRequest, grains)));
    const int q_begin = word(which, offsetof(SplitRequest, q_begin)), count = last - first + 1;
    if (first > worker || worker > last || last >= gridDim.x || q_len > uint32_t(call_.piece_tokens.value))
      return {};
    const auto row_of = [&](int worker, bool starts) {
      return call_.partial_row(worker_slot(call_, worker, starts), 0);
    };
    return {q_begin,
            int(q_len),
            count,
            count,
            0,
            int(worker - first),
            count,
            row_of(first, true),
            row_of(first, false),
            row_of(1, false)};
  }

  // Only starts the check. Without a condition, ptxas would move the wait up.
  __device__ void wait() {
    if (!has_waited_) wait_for_prior_kernels(), truth_ = read();
    has_waited_ = true;
  }

  __device__ bool hold() const { return !__any_sync(kAllLanes, guess_ != truth_); }
  __device__ void correct() { guess_ = truth_; }

 private:
  __device__ uint32_t read() const {
    if (!call_.split_requests) return 0;
    return __ldcg(reinterpret_cast<const int*>(call_.split_requests + 2 * blockIdx.x) +
                  lane_id() % (2 * sizeof(SplitRequest) / 4));
  }

  __device__ uint32_t word(int which, int byte) const {
    return from_lane(guess_, (which * sizeof(SplitRequest) + byte) / 4);
  }

  const DecodeCall& call_;
  uint32_t guess_, truth_ = 0;
  bool has_waited_ = false;
};

// A lane takes kFours groups of four columns of one row. Where it cannot load all their parts at once, the
// warp forms teams, each of which takes a run of them.
template <int kFours>
__device__ void merge(const DecodeCall& call, const Parts& parts, int warp, int warps, SplitNotes& notes) {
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
    to = {pinned(to.values), pinned(to.lse)};

    // Addresses first, so that little but the loads is left for after the wait.
    const Softmax* const softmaxes = pinned(call.partial_softmax + row);
    const float* const values =
        pinned(call.partial_values + uint64_t(row) * uint32_t(call.head_size) + (exists ? column : 0));
    Partial<kFours> loaded[kPartsAtOnce], total;
    notes.wait();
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
    if (!notes.hold()) return;
    if (exists && team == 0) to.finish(call, terms, total, column);
  }
}

// With so few registers, a block can wait beside most of the attention kernels.
__global__ void __maxnreg__(96) merge_splits_kernel(const __grid_constant__ DecodeCall call) {
  let_next_kernel_start();
  if (warp_id() == kWarps - 1) warm_parameters(call);
  for (SplitNotes notes(call);; notes.correct()) {
    // With two requests, every other warp takes the second.
    const int warp = blockIdx.y * kWarps + warp_id(), has_both = notes.has(0) & notes.has(1);
    const Parts parts = rarely(call.batch_invariant) ? parts_of_token(call, blockIdx.x)
                                                     : notes.parts(has_both ? warp % 2 : notes.has(1));
    const int rank = warp >> has_both, warps = gridDim.y * kWarps >> has_both;
    const auto suits = [&](int fours) {
      return parts.positions * fours <= kLoads && call.head_size % (fours * kFourStep) == 0;
    };
    if (parts.count > 1)
      suits(4)   ? merge<4>(call, parts, rank, warps, notes)
      : suits(2) ? merge<2>(call, parts, rank, warps, notes)
                 : merge<1>(call, parts, rank, warps, notes);
    // One block at least must wait, or the next kernel could see this one finish before the attention kernel.
    if (call.batch_invariant && blockIdx.x + blockIdx.y > 0) break;
    notes.wait();
    if (notes.hold()) break;
  }
}

}  // namespace

void merge_splits(const DecodeCall& call, const Gpu& gpu) {
  if (call.requests == 0 || !call.partial_values || 0) return;
  const int posts = call.batch_invariant ? call.tokens : call.workers.value;
  const int64_t floats = int64_t{call.q_heads} * call.head_size *
                         (call.batch_invariant ? call.fixed_splits : 2 * call.piece_tokens.value);
  // Enough blocks to load everything at once, within a few waves. Each scans the lengths, so a large batch
  // gets fewer.
  const int waves = 4;
  const int64_t wanted = ceil_div<int64_t>(floats, kWarps * kWarpSize * 5 * 4);
  const int blocks =
      static_cast<int>(std::clamp<int64_t>(waves * gpu.device.multiprocessors / posts, 1, wanted));
  launch<merge_splits_kernel>(gpu, {dim3(posts, blocks), kWarps * kWarpSize}, call);
}

}  // namespace decodeops::attention
