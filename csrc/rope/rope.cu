// rope for widths of whole vectors. At a few tokens every instruction before the first load shows, so this
// kernel leaves out all that general.cu can do besides, and its parameters fill just two cache lines.
#include "core/dispatch.h"
#include "device/launch.cuh"
#include "device/pending_octet.cuh"
#include "rope/kernels.h"
#include "rope/turn.cuh"

namespace decodeops::rope {
namespace {

constexpr int kThreads = 128;

// Strides count bytes.
struct Call {
  Indices positions;
  Strided<char, 1> cos_sin;
  int max_positions;
  int lanes, lane_bits;  // Of a head: those that work, and those that it takes up
  Strided<char, 2> q, k;
  int q_heads, heads;
};

// The position is asked for first, and the addresses are worked out while it travels.
template <DType kDType, DType kTableDType, bool kInterleaved>
__global__ void __launch_bounds__(kThreads) turn_kernel(const __grid_constant__ Call call) {
  const uint32_t token = blockIdx.x;
  wait_for_prior_kernels();
  PendingIndex pending_position;
  pending_position.fetch(call.positions, token);
  let_next_kernel_start();

  const int thread = blockIdx.y * kThreads + threadIdx.x;
  const int head = thread >> call.lane_bits, lane = thread - (head << call.lane_bits);
  if (head >= call.heads || lane >= call.lanes) return;
  char* q_row = &element_at(call.q, token, static_cast<uint32_t>(head));
  char* k_row = &element_at(call.k, token, static_cast<uint32_t>(head - call.q_heads));
  char* row = head < call.q_heads ? q_row : k_row;
  const int octets[] = {kInterleaved ? 2 * lane : lane, kInterleaved ? 2 * lane + 1 : call.lanes + lane};
  PendingOctet pending[2];
  for (int i = 0; i < 2; ++i) pending[i].fetch(row, octets[i], kDType);

  // The row is aligned, so this adds nothing. It stops the compiler from waiting for the position first.
  pending_position.high |= reinterpret_cast<uintptr_t>(row) & 1;
  const auto position = static_cast<uint32_t>(pending_position.get());
  const bool has_angles = position < static_cast<uint32_t>(call.max_positions);
  Octet cos = {{NAN, NAN, NAN, NAN, NAN, NAN, NAN, NAN}}, sin;
  if (has_angles) {
    const char* angles = &element_at(call.cos_sin, position);
    cos = load_octet(angles, lane, kTableDType);
    sin = load_octet(angles, call.lanes + lane, kTableDType);
  }
  Values x = {pending[0].get(kDType), pending[1].get(kDType)};
  turn_octets(x, cos, sin, kInterleaved);
  for (int i = 0; i < 2; ++i) store_octet(row, octets[i], kDType, x[i]);
}

}  // namespace

void rope(const RopeParams& params, const Gpu& gpu) {
  const Rotation& rotation = params.rotation;
  if (rotation.width % kVectorWidth != 0) return rope_by_elements(params, gpu);

  const int heads = params.q.count + params.k.count, lanes = rotation.width / kVectorWidth;
  const int lane_bits = ceil_log2(lanes);
  const Call call = {
      rotation.positions,      in_bytes(rotation.cos_sin), rotation.max_positions, lanes, lane_bits,
      in_bytes(params.q.rows), in_bytes(params.k.rows),    params.q.count,         heads};
  const LaunchShape shape = {dim3(params.tokens, ceil_div(heads << lane_bits, kThreads)), kThreads};
  with_float_type(params.q.rows.dtype, [&](auto dtype) {
    with_float_type(rotation.cos_sin.dtype, [&](auto table_dtype) {
      constexpr DType kDType = decltype(dtype)::value, kTableDType = decltype(table_dtype)::value;
      if (rotation.interleaved) return launch<turn_kernel<kDType, kTableDType, true>>(gpu, shape, call);
      launch<turn_kernel<kDType, kTableDType, false>>(gpu, shape, call);
    });
  });
}

}  // namespace decodeops::rope
