// moe_route. A warp takes a token and keeps its experts in registers, as integer keys, so that finding the
// best that is left takes two of the hardware's warp reductions.
#include "device/launch.cuh"
#include "moe/top_k.cuh"

namespace decodeops::moe {
namespace {

constexpr int kWarps = 4;

// Each group of experts has lanes of its own.
struct Call : RouteParams {
  int group_size = 0;
  int lane_bits = 0;  // A group has 2^lane_bits lanes

  __device__ int group() const { return lane_id() >> lane_bits; }
};

__device__ inline Run run_of_lane(const Call& call, int slots) {
  const int start = min((lane_id() & ((1 << call.lane_bits) - 1)) * slots, call.group_size);
  return {call.group() * call.group_size + start, call.group_size - start};
}

// PendingFloat for a whole run. A lone warp pays for every instruction, so the slots share one address, and
// one branch on the dtype.
template <int kSlots>
class PendingRun {
 public:
  __device__ void fetch(const char* first, DType dtype, int count) {
    const int wide_count = dtype == DType::f32 ? count : 0, narrow_count = count - wide_count;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (slot < wide_count) wide_[slot] = at<uint32_t>(first + 4 * slot);
      if (slot < narrow_count) narrow_[slot] = at<uint16_t>(first + 2 * slot);
    }
  }

  __device__ void get(float (&values)[kSlots], DType dtype) const {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot)
      values[slot] = bits_as<float>(wide_[slot] + (narrow_[slot] << 16));
    if (dtype != DType::f16) return;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) values[slot] = unpack<half>(narrow_[slot]).x;
  }

 private:
  uint32_t wide_[kSlots] = {}, narrow_[kSlots] = {};
};

// The key of this lane's group: that of its best expert, or with a bias of the sum of its best two.
template <int kSlots>
__device__ inline uint32_t group_key(const Call& call, const uint32_t (&keys)[kSlots]) {
  uint32_t first = kOut, second = kOut;
  const auto admit = [&](uint32_t key) { second = max(second, min(first, key)), first = max(first, key); };
#pragma unroll
  for (const uint32_t key : keys) admit(key);
#pragma unroll 1
  for (int bit = 1; bit < 1 << call.lane_bits; bit *= 2) {
    const uint32_t other_first = __shfl_xor_sync(kAllLanes, first, bit);
    second = max(second, __shfl_xor_sync(kAllLanes, second, bit));
    admit(other_first);
  }
  return call.bias.data ? key_of_any(value_of_key(first) + value_of_key(second)) : first;
}

template <int kSlots>
__device__ inline void bar_lesser_groups(const Call& call, uint32_t (&keys)[kSlots]) {
  const uint32_t mine = group_key(call, keys);
  int ahead = 0;
#pragma unroll 8
  for (int group = 0; group < call.groups; ++group) {
    const uint32_t theirs = from_lane(mine, group << call.lane_bits);
    ahead += theirs > mine || (theirs == mine && group < call.group());
  }
#pragma unroll
  for (uint32_t& key : keys) key = ahead < call.top_groups ? key : kOut;
}

template <int kSlots>
__global__ void __launch_bounds__(kWarps* kWarpSize) route_kernel(const __grid_constant__ Call call) {
  warm_parameters(call);
  const int64_t token = int64_t{blockIdx.x} * kWarps + warp_id();
  const Run run = run_of_lane(call, kSlots);
  const DType dtype = call.logits.dtype;
  const char* row = row_at(call.logits, token);
  const char* lane_logits = row + run.first * bytes_of(dtype);
  const char* lane_bias = static_cast<const char*>(call.bias.data) + run.first * bytes_of(call.bias.dtype);
  wait_for_prior_kernels();
  let_next_kernel_start();
  if (token >= call.tokens) return;

  PendingRun<kSlots> pending_logits, pending_bias;
  pending_logits.fetch(lane_logits, dtype, run.count);
  if (call.bias.data) pending_bias.fetch(lane_bias, call.bias.dtype, run.count);

  // Without a bias the logits themselves are ranked, so that rounding a score cannot change a choice.
  float logits[kSlots];
  uint32_t keys[kSlots];
  pending_logits.get(logits, dtype);
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) keys[slot] = slot < run.count ? key_of_any(logits[slot]) : kOut;
  const Scorer score = call.sigmoid ? Scorer{true} : softmax_of(call, run, logits, keys);
  if (call.bias.data) {
    float bias[kSlots];
    pending_bias.get(bias, call.bias.dtype);
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const uint32_t key = key_of_any(score(logits[slot]) + bias[slot]);
      keys[slot] = slot < run.count ? key : kOut;
    }
  }
  if (call.top_groups < call.groups) bar_lesser_groups(call, keys);

  // The lanes after the last choice take the shared experts.
  const int id = choose(call, run, keys, call.experts + lane_id() - call.top_k);
  const bool is_routed = lane_id() < call.top_k;
  const float share = share_of(call, is_routed ? score(load_float(row, id, dtype)) : 0);
  const int choices = call.top_k + call.shared_experts;
  if (lane_id() >= choices) return;
  call.ids[token * choices + lane_id()] = id;
  call.weights[token * choices + lane_id()] = is_routed ? share * call.scale : 1;
}

}  // namespace

void moe_route(const RouteParams& params, const Gpu& gpu) {
  const Call call = {params, params.experts / params.groups, ceil_log2(kWarpSize / params.groups)};
  const LaunchShape shape = {dim3(static_cast<uint32_t>(ceil_div<int64_t>(params.tokens, kWarps))),
                             kWarps * kWarpSize};
  const int slots = ceil_div(params.experts, kWarpSize);
  if (slots <= 4) return launch<route_kernel<4>>(gpu, shape, call);
  if (slots <= 8) return launch<route_kernel<8>>(gpu, shape, call);
  if (slots <= 16) return launch<route_kernel<16>>(gpu, shape, call);
  launch<route_kernel<kMaxExperts / kWarpSize>>(gpu, shape, call);
}

}  // namespace decodeops::moe
