// merge_state and merge_states: combines attention over disjoint sets of keys.
#include <algorithm>

#include "attention/kernels.h"
#include "device/launch.cuh"
#include "device/memory.cuh"

namespace decodeops::attention {
namespace {

constexpr int kThreads = 128;

struct MergeCall : MergeParams {
  int threads_per_row_log2 = 0;
  int pieces = 0;  // In a row
  Divisor heads_divisor;
};

// What a thread moves at once: kWidth neighbouring elements.
template <class T, int kWidth>
struct Piece {
  using Bits = std::conditional_t<kWidth == 1, T, uint4>;

  __device__ static Octet widen(Bits bits) {
    if constexpr (kWidth == 1) return {{static_cast<float>(bits)}};
    if constexpr (kWidth == 4)
      return {
          {bits_as<float>(bits.x), bits_as<float>(bits.y), bits_as<float>(bits.z), bits_as<float>(bits.w)}};
    if constexpr (kWidth == 8) return unpack_octet(bits, kIsHalf<T> ? DType::f16 : DType::bf16);
  }

  __device__ static Bits narrow(const Octet& x) {
    if constexpr (kWidth == 1) return static_cast<T>(x[0]);
    if constexpr (kWidth == 4) return bits_as<uint4>(float4{x[0], x[1], x[2], x[3]});
    if constexpr (kWidth == 8) return pack_octet(x, kIsHalf<T> ? DType::f16 : DType::bf16);
  }
};

// Parts come two at a time, their values along with their LSEs, so merge_state is one trip to memory.

template <class T, int kWidth, bool kIsPair>
__global__ void __launch_bounds__(kThreads) merge_states_kernel(const __grid_constant__ MergeCall call) {
  using Values = Piece<T, kWidth>;
  using Bits = typename Values::Bits;
  const uint32_t threads_per_row = 1u << call.threads_per_row_log2,
                 first_piece = threadIdx.x & (threads_per_row - 1);
  const uint32_t row =
      blockIdx.x * (kThreads >> call.threads_per_row_log2) + (threadIdx.x >> call.threads_per_row_log2);
  const uint32_t token = call.heads_divisor.divide(row), head = row - token * call.heads;
  const bool is_live = row < static_cast<uint32_t>(call.tokens * call.heads);
  const auto values_of = [&](const State& state) {
    return static_cast<T*>(state.v.data) + token * state.v.stride[0] + head * state.v.stride[1];
  };
  const T* const v_rows[] = {values_of(call.first), values_of(call.second)};
  const float* const s_rows[] = {&element_at(call.first.s, token, head),
                                 &element_at(call.second.s, token, head)};
  T* const out = values_of(call.out);
  float* const out_lse = &element_at(call.out.s, token, head);
  const float to_base2 = call.lse_base2 ? 1 : kLog2E;
  wait_for_prior_kernels();
  let_next_kernel_start();

  float lse = 0;
#pragma unroll 1
  for (int piece = first_piece; is_live && piece < call.pieces; piece += threads_per_row) {
    float max = -FLT_MAX, sum = 0, total[kWidth] = {};
    int64_t v_offset = piece * kWidth, s_offset = 0;
    for (int left = kIsPair ? 2 : call.parts; left > 0;
         left -= 2, v_offset += 2 * call.v_part_stride, s_offset += 2 * call.s_part_stride) {
      const Bits v[] = {at<Bits>(v_rows[0] + v_offset),
                        at<Bits>((left > 1 ? v_rows[1] : v_rows[0]) + v_offset)};
      float s[] = {s_rows[0][s_offset], left > 1 ? s_rows[1][s_offset] : -INFINITY};
      for (float& part : s) part = part == INFINITY ? -INFINITY : part;
      const float new_max = fmaxf(max, fmaxf(s[0], s[1])), kept = fast_exp2((max - new_max) * to_base2);
      max = new_max;
      if (!kIsPair) {
        sum *= kept;
        for (float& value : total) value *= kept;
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Octet values = Values::widen(s[i] == -INFINITY ? Bits() : v[i]);  // Empty, whatever it holds
        const float weight = fast_exp2((s[i] - max) * to_base2);
        sum += weight;
#pragma unroll
        for (int j = 0; j < kWidth; ++j) total[j] = fmaf(values[j], weight, total[j]);
      }
    }
    const float factor = sum == 0 ? 0 : __fdividef(1, sum);
    Octet merged;
#pragma unroll
    for (int j = 0; j < kWidth; ++j) merged[j] = total[j] * factor;
    at<Bits>(out + piece * kWidth) = Values::narrow(merged);
    lse = fmaf(__log2f(sum), call.lse_base2 ? 1 : kLn2, max);
  }

  __syncwarp();  // In place, the row's other threads must have read the old LSE
  if (is_live && first_piece == 0 && call.out.s.data) *out_lse = lse;
}

template <class T, int kWidth = 16 / sizeof(T)>
void launch_merge(MergeCall& call, const Gpu& gpu) {
  if constexpr (kWidth > 1) {
    const bool has_vectors = call.head_size % kWidth == 0 && is_aligned(call.first.v) &&
                             is_aligned(call.second.v) && is_aligned(call.out.v);
    if (!has_vectors) return launch_merge<T, 1>(call, gpu);
  }
  call.pieces = call.head_size / kWidth;
  while ((1 << call.threads_per_row_log2) < std::min(call.pieces, 32)) ++call.threads_per_row_log2;
  const int64_t all_threads = call.tokens * call.heads << call.threads_per_row_log2;
  const LaunchShape shape = {dim3(static_cast<uint32_t>(ceil_div<int64_t>(all_threads, kThreads))), kThreads};
  call.parts == 2 ? launch<merge_states_kernel<T, kWidth, true>>(gpu, shape, call)
                  : launch<merge_states_kernel<T, kWidth, false>>(gpu, shape, call);
}

}  // namespace

void merge_states(const MergeParams& params, const Gpu& gpu) {
  MergeCall call = {params, 0, 0, Divisor(params.heads)};
  if (!call.second.v.data) {
    call.second = call.first;
    call.second.v.data =
        static_cast<char*>(call.first.v.data) + call.v_part_stride * bytes_of(call.first.v.dtype);
    call.second.s.data += call.s_part_stride;
  }
  switch (call.out.v.dtype) {
    case DType::f16: return launch_merge<half>(call, gpu);
    case DType::bf16: return launch_merge<bfloat16>(call, gpu);
    default: return launch_merge<float>(call, gpu);
  }
}

}  // namespace decodeops::attention
