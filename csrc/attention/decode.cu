// Decode attention's launcher, and the second kernel, which merges the requests that blocks have shared.
#include <algorithm>

#include "attention/result.cuh"
#include "attention/schedule.cuh"
#include "device/launch.cuh"

namespace decodeops::attention {

template <class Cache>
void launch_decode(DecodeCall& call, const Gpu& gpu);

namespace {

constexpr int kMaxFixedSplits = 32;

// The partial results of one request.
struct Parts {
  Request request;
  int count = 0;
  int origin = 0;  // The worker that has the first part, or under batch_invariant the split that has it

  __device__ int positions(const DecodeCall& call) const {
    return call.batch_invariant ? call.fixed_splits : count;
  }

  // The slot that comes i-th in the sum, or -1 where a split has no keys.
  __device__ int slot(const DecodeCall& call, int i) const {
    if (i >= positions(call)) return -1;
    if (!call.batch_invariant) return worker_slot(origin + i, i == 0);
    const int part = i < origin ? i - origin + call.fixed_splits : i - origin;
    return part < count ? request.index * call.slots_per_request + part : -1;
  }
};

// The request that this worker starts and hands on, if any.
__device__ Parts parts_from_worker(const DecodeCall& call, int worker) {
  const Share next = find_share(call, worker + 1);
  if (next.request == call.requests || next.offset == 0 || next.offset > next.cost) return {};
  const Request request = load_request(call, next.request);
  const int tiles_left = extent_of(call, request).tiles - next.offset;
  if (tiles_left <= 0) return {};
  return {request, 1 + static_cast<int>(ceil_div<int64_t>(tiles_left, next.cost)), worker};
}

__device__ Parts parts_of_request(const DecodeCall& call, int index) {
  if (index >= call.requests) return {};
  const Request request = load_request(call, index);
  return {request, extent_of(call, request).parts, request.first_tile() / kChunkTiles % call.fixed_splits};
}

// Tokens outside every request are empty, and those of a request with a bad token range are NaN.
__device__ void write_unowned_tokens(const DecodeCall& call, int head, int column) {
  const auto boundary = [&](int request) { return load_wide_index(call.q_indptr, request); };
  for (int64_t token = blockIdx.z * gridDim.x + blockIdx.x; token < call.tokens;
       token += gridDim.z * gridDim.x) {
    float value = 0, lse = -INFINITY;
    if (boundary(0) <= token && token < boundary(call.requests)) {
      int low = 0;
      for (int high = call.requests; high - low > 1;) {
        const int middle = (low + high) / 2;
        (boundary(middle) <= token ? low : high) = middle;
      }
      if (owns_valid_tokens(call, load_index(call.q_indptr, low), load_index(call.q_indptr, low + 1)))
        continue;
      value = lse = NAN;
    }
    store_result(call, static_cast<int>(token), head, column, {value, value, value, value}, lse);
  }
}

// A block merges one output row. Each warp takes 32 columns, and its four quarters take turns at the parts.
__global__ void __launch_bounds__(512) merge_splits_kernel(const __grid_constant__ DecodeCall call) {
  constexpr int kQuarters = 4, kLoadsInFlight = 4;
  let_next_kernel_start();
  const int head = blockIdx.y, q_token = blockIdx.z;
  const int quarter = lane_id() / 8, column = threadIdx.x / kWarpSize * 32 + lane_id() % 8 * 4;
  const bool writes = quarter == 0 && column < call.head_size;

  // The attention kernel lets this one start only after its own wait, so all inputs are final already.
  if (call.q_indptr.data && writes) write_unowned_tokens(call, head, column);
  const Parts parts =
      call.batch_invariant ? parts_of_request(call, blockIdx.x) : parts_from_worker(call, blockIdx.x);
  const bool has_work = parts.count > 1 && q_token < parts.request.q_len;
  const HeadTerms terms(call, head);
  // One block always waits, or the next kernel could see this one finish before the attention kernel.
  if (has_work || (blockIdx.x | blockIdx.y | blockIdx.z) == 0) wait_for_prior_kernels();
  if (!has_work) return;

  Partial total;
  for (int first = quarter; first < parts.positions(call); first += kQuarters * kLoadsInFlight) {
    Partial loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int slot = parts.slot(call, first + i * kQuarters);
      if (slot < 0 || column >= call.head_size) continue;
      const int64_t row = call.partial_row(slot, q_token, head);
      loaded[i] = {call.partial_softmax[row],
                   at<float4>(&call.partial_values[row * call.head_size + column])};
    }
    float max = total.softmax.max;
    for (const Partial& part : loaded) max = fmaxf(max, part.softmax.max);
    total.raise_max(max);
    for (const Partial& part : loaded) total.add(part);
  }
  total.raise_max(max_lanes<8>(total.softmax.max));
  total.softmax.sum = sum_lanes<8>(total.softmax.sum);
  const float4 v = total.values;
  total.values = {sum_lanes<8>(v.x), sum_lanes<8>(v.y), sum_lanes<8>(v.z), sum_lanes<8>(v.w)};
  if (writes) finish_result(call, parts.request.q_begin + q_token, head, column, terms, total);
}

}  // namespace

void plan_splits(DecodeCall& call, int blocks_per_worker, const Gpu& gpu) {
  call.workers = std::max(1, tune("OCC", 1) * gpu.device.multiprocessors / blocks_per_worker);
  int64_t slots = 2 * call.workers;
  if (call.batch_invariant) {
    const int64_t longest = std::min<int64_t>(call.table.width, kMaxLength) * call.table.page_size;
    call.fixed_splits = std::clamp(gpu.device.multiprocessors / call.kv_heads, 1, kMaxFixedSplits);
    call.slots_per_request = static_cast<int>(
        std::clamp<int64_t>(ceil_div<int64_t>(longest, kChunkTiles * kTileKeys), 1, call.fixed_splits));
    slots = call.slots_per_request > 1 ? int64_t{call.requests} * call.slots_per_request : 0;
  }
  const int64_t rows = slots * call.max_q_len * call.q_heads;
  call.partial_values =
      static_cast<float*>(gpu.scratch(rows * (call.head_size * sizeof(float) + sizeof(Softmax))));
  call.partial_softmax = reinterpret_cast<Softmax*>(call.partial_values + rows * call.head_size);
}

void decode(const DecodeParams& params, const Gpu& gpu) {
  DecodeCall call;
  static_cast<DecodeParams&>(call) = params;
  call.page_size = Divisor(std::max(1, params.table.page_size));
  call.group = Divisor(params.q_heads / params.kv_heads);
  call.cache_is_aligned = is_aligned(params.k) && is_aligned(params.v) && params.head_size % 16 == 0;

  switch (params.k.dtype) {
    case DType::f16: launch_decode<half>(call, gpu); break;
    case DType::bf16: launch_decode<bfloat16>(call, gpu); break;
    case DType::e4m3: launch_decode<e4m3>(call, gpu); break;
    case DType::e5m2: launch_decode<e5m2>(call, gpu); break;
    default: launch_decode<float>(call, gpu);
  }
  if (tune("NOMERGE", 0)) return;
  const int candidates = call.batch_invariant ? call.requests : call.workers - 1;
  const dim3 grid(std::max(1, candidates), call.q_heads, call.max_q_len);
  launch<merge_splits_kernel>(gpu, {grid, round_up(call.head_size, kWarpSize)}, call);
}

}  // namespace decodeops::attention
