// rope_append_kv, and rope for ragged widths. A thread owns two octets of one head. It waits for memory
// twice: for its values and the position, then for that row of the table.
#include "core/dispatch.h"
#include "device/cache.cuh"
#include "device/pending_octet.cuh"
#include "device/row_slices.cuh"
#include "device/warp.cuh"
#include "rope/kernels.h"
#include "rope/turn.cuh"

namespace decodeops::rope {
namespace {

constexpr int kThreads = 128;

enum Role { kQuery, kKey, kValue, kRoles };

// A block serves one token and one role.
struct Part {
  Heads heads;
  int first_slice = 0;
  Floats norm;
};

struct Call {
  Part parts[kRoles];
  Rotation rotation;
  int head_size = 0;  // As much of a head as is read
  int lane_bits = 0;  // A head has 2^lane_bits lanes, which is at most a warp
  RowSlices slices{1};
  float eps = 0;
  CacheWrite write;
};

// For a width whose halves are not whole octets. The thread holds the 16 elements from `first` on, and finds
// their partners in shared memory.
__device__ inline void turn_elements(Values& x, int first, const Rotation& rotation, const char* angles) {
  float* head = reinterpret_cast<float*>(dynamic_shared()) + kVectorWidth * threadIdx.x - first;
#pragma unroll
  for (int i = 0; i < 2; ++i) store_octet(head + first, i, DType::f32, x[i]);
  __syncwarp();
  const int pairs = rotation.width / 2, distance = rotation.interleaved ? 1 : pairs;
#pragma unroll
  for (int i = 0; i < kVectorWidth; ++i) {
    const int element = first + i;
    if (element >= rotation.width) continue;
    const bool leads = rotation.interleaved ? element % 2 == 0 : element < pairs;
    const int pair = rotation.interleaved ? element / 2 : leads ? element : element - pairs;
    const float partner = leads ? -head[element + distance] : head[element - distance];
    const auto table = [&](int column) {
      return angles ? load_float(angles, column, rotation.cos_sin.dtype) : NAN;
    };
    x[i / 8][i % 8] = turned(x[i / 8][i % 8], partner, table(pair), table(pairs + pair));
  }
}

// Threads beyond the heads, or beyond a head's end, load and store nothing but stay for the shuffles.
// Asking for four blocks keeps the turn by elements from spilling.
template <DType kDType, bool kAppends, bool kByVectors>
__global__ void __launch_bounds__(kThreads, kByVectors ? 0 : 4)
    rope_kernel(const __grid_constant__ Call call) {
  warm_parameters(call);
  const Rotation& rotation = call.rotation;
  const int token = call.slices.row(), slice = call.slices.slice();
  const int role =
      (slice >= call.parts[kKey].first_slice) + (kAppends && slice >= call.parts[kValue].first_slice);
  const Part& part = call.parts[role];
  const int thread = (slice - part.first_slice) * kThreads + threadIdx.x;
  const int head = thread >> call.lane_bits, lane = thread - (head << call.lane_bits);
  const int turning_lanes = rotation.width / kVectorWidth;
  const bool turns_octets = kByVectors && role != kValue && lane < turning_lanes;
  const bool is_split = turns_octets && !rotation.interleaved;
  const int octets[] = {is_split ? lane : 2 * lane, is_split ? turning_lanes + lane : 2 * lane + 1};
  const auto is_live = [&](int i) { return head < part.heads.count && 8 * octets[i] < call.head_size; };
  const bool normalizes = kAppends && part.norm.data, is_cached = kAppends && role != kQuery;
  const Rows<3>& cache = role == kValue ? call.write.v_cache : call.write.k_cache;
  const Floats& scales = role == kValue ? call.write.v_scale : call.write.k_scale;
  char* row = typed_row_at<kDType>(part.heads.rows, token, head);
  wait_for_prior_kernels();
  let_next_kernel_start();
  if ((thread - lane_id()) >> call.lane_bits >= part.heads.count) return;  // Whole warps

  PendingIndex pending_position;
  pending_position.fetch(rotation.positions, token);
  PendingOctet pending[2], weights[2], cos, sin;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (is_live(i)) pending[i].fetch(row, octets[i], kDType);
    if (is_live(i) && normalizes) weights[i].fetch(part.norm.data, octets[i], part.norm.dtype);
  }
  PendingFloat scale;
  int64_t slot = -1;
  if (is_cached && is_live(0)) {
    scale = PendingFloat(scales, head);
    slot = load_wide_index(call.write.slots, token);
  }

  const int position = pending_position.get();
  const bool has_angles = position >= 0 && position < rotation.max_positions;
  const char* angles = row_at(rotation.cos_sin, position);
  if (turns_octets && has_angles) {
    cos.fetch(angles, lane, rotation.cos_sin.dtype);
    sin.fetch(angles, turning_lanes + lane, rotation.cos_sin.dtype);
  }

  if (is_cached) row = cache_row(call.write, cache, slot, head);
  Values x = {pending[0].get(kDType), pending[1].get(kDType)};
  if (normalizes) normalize(x, weights, part.norm.dtype, call.head_size, call.lane_bits, call.eps);
  if (turns_octets && has_angles) {
    turn_octets(x, cos.get(rotation.cos_sin.dtype), sin.get(rotation.cos_sin.dtype), rotation.interleaved);
  } else if (turns_octets) {
    x[0] = x[1] = {{NAN, NAN, NAN, NAN, NAN, NAN, NAN, NAN}};
  }
  if (!kByVectors && role != kValue)
    turn_elements(x, kVectorWidth * lane, rotation, has_angles ? angles : nullptr);

#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (is_live(i) && !is_cached) store_octet(row, octets[i], kDType, x[i]);
    if (is_live(i) && is_cached && row)
      store_in_cache(row, octets[i], cache.dtype, x[i], scale.get(scales, 1));
  }
}

template <bool kAppends>
void launch_rope(Call call, int64_t tokens, const Gpu& gpu) {
  call.lane_bits = ceil_log2(ceil_div(call.head_size, kVectorWidth));
  int slices = 0;
  for (Part& part : call.parts) {
    part.first_slice = slices;
    slices += ceil_div(part.heads.count << call.lane_bits, kThreads);
  }
  call.slices = RowSlices(slices);
  const dim3 grid = call.slices.grid(tokens);
  with_float_type(call.parts[kQuery].heads.rows.dtype, [&](auto dtype) {
    constexpr DType kDType = decltype(dtype)::value;
    if constexpr (kAppends) {
      if (call.rotation.width % kVectorWidth == 0) {
        return launch<rope_kernel<kDType, true, true>>(gpu, {grid, kThreads}, call);
      }
    }
    launch<rope_kernel<kDType, kAppends, false>>(gpu, {grid, kThreads, kThreads * sizeof(Values)}, call);
  });
}

}  // namespace

void rope_by_elements(const RopeParams& params, const Gpu& gpu) {
  Call call;
  call.parts[kQuery].heads = params.q;
  call.parts[kKey].heads = params.k;
  call.rotation = params.rotation;
  call.head_size = round_up(params.rotation.width, 8);  // The rest stays as it is
  launch_rope<false>(call, params.tokens, gpu);
}

void rope_append_kv(const RopeAppendParams& params, const Gpu& gpu) {
  const CacheWrite& write = params.write;
  Call call;
  call.parts[kQuery].heads = params.q;
  call.parts[kQuery].norm = params.q_norm;
  call.parts[kKey].heads = {write.k, write.kv_heads};
  call.parts[kKey].norm = params.k_norm;
  call.parts[kValue].heads = {write.v, write.kv_heads};
  call.rotation = params.rotation;
  call.head_size = write.head_size;
  call.eps = params.eps;
  call.write = write;
  launch_rope<true>(call, write.tokens, gpu);
}

}  // namespace decodeops::rope
