// merge_state and merge_states: combines attention over disjoint sets of keys.
#include <algorithm>

#include "attention/kernels.h"
#include "core/dispatch.h"
#include "device/launch.cuh"
#include "device/memory.cuh"

namespace decodeops::attention {
namespace {

constexpr int kThreads = 128;

// One row's tensors. Parts after the first two follow at the call's steps.
struct Places {
  char *v[2], *out;
  float *s[2], *lse;
};

// Two contiguous states need nothing from `heads` on. A small call is over so soon that reading strides would
// add a tenth to it.
struct MergeCall {
  uint32_t rows, head_size;
  int threads_per_row_log2;
  bool lse_base2, has_lse;
  Places first_row;
  Divisor heads;
  MergeParams params;
};

__host__ __device__ Places places_of(const MergeParams& p, uint32_t token, uint32_t head) {
  const auto v = [&](const State& state) { return row_at(state.v, token, head); };
  const auto s = [&](const State& state) { return &element_at(state.s, token, head); };
  return {{v(p.first), v(p.second)}, v(p.out), {s(p.first), s(p.second)}, s(p.out)};
}

// A thread moves kWidth neighbouring elements at once. Parts come two at a time, their values along with
// their LSEs, so merge_state is one trip to memory.
template <DType kDType, int kWidth, bool kIsPair, bool kIsDense>
__global__ void __launch_bounds__(kThreads) merge_states_kernel(const __grid_constant__ MergeCall call) {
  const uint32_t threads_per_row = 1u << call.threads_per_row_log2,
                 first_piece = threadIdx.x & (threads_per_row - 1);
  const uint32_t row =
      blockIdx.x * (kThreads >> call.threads_per_row_log2) + (threadIdx.x >> call.threads_per_row_log2);
  const bool is_live = row < call.rows;
  const uint32_t token = call.heads.divide(row), rows_on = kIsDense ? row : 0;
  const Places places =
      kIsDense ? call.first_row : places_of(call.params, token, row - token * call.heads.value);
  const int64_t bytes_on = uint64_t{rows_on} * (call.head_size * bytes_of(kDType));
  const float to_base2 = call.lse_base2 ? 1 : kLog2E;
  wait_for_prior_kernels();
  let_next_kernel_start();

  float lse = 0;
#pragma unroll 1
  for (uint32_t piece = first_piece; is_live && piece < call.head_size / kWidth; piece += threads_per_row) {
    float max = -FLT_MAX, sum = 0;
    Octet total;
    int64_t v_offset = bytes_on, s_offset = rows_on;
    for (int left = kIsPair ? 2 : call.params.parts; left > 0;
         left -= 2, v_offset += 2 * call.params.v_part_bytes, s_offset += 2 * call.params.s_part_stride) {
      const auto load = [&](const char* v) {
        return kWidth > 1 ? load_octet(v + v_offset, piece, kDType)
                          : Octet{{load_float(v + v_offset, piece, kDType)}};
      };
      const Octet v[] = {load(places.v[0]), load(left > 1 ? places.v[1] : places.v[0])};
      float s[] = {places.s[0][s_offset], left > 1 ? places.s[1][s_offset] : -INFINITY};
      for (float& part : s) part = part == INFINITY ? -INFINITY : part;
      const float new_max = fmaxf(max, fmaxf(s[0], s[1])), kept = fast_exp2((max - new_max) * to_base2);
      max = new_max;
      if (!kIsPair) {
        sum *= kept;
        for (float& value : total.value) value *= kept;
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float weight = fast_exp2((s[i] - max) * to_base2);
        sum += weight;
#pragma unroll
        for (int j = 0; j < kWidth; ++j)  // An empty part may hold anything
          total[j] = s[i] == -INFINITY ? total[j] : fmaf(v[i][j], weight, total[j]);
      }
    }
    const float factor = sum == 0 ? 0 : __fdividef(1, sum);
    for (float& value : total.value) value *= factor;
    kWidth > 1 ? store_octet(places.out + bytes_on, piece, kDType, total)
               : store_float(places.out, piece, kDType, total[0]);
    lse = fmaf(__log2f(sum), call.lse_base2 ? 1 : kLn2, max);
  }

  __syncwarp();  // In place, the row's other threads must have read the old LSE
  if (is_live && first_piece == 0 && call.has_lse) places.lse[rows_on] = lse;
}

}  // namespace

void merge_states(const MergeParams& p, const Gpu& gpu) {
  const auto steps_by = [&](const int64_t (&stride)[2], int64_t row) {
    return (p.heads == 1 || stride[1] == row) && (p.rows == p.heads || stride[0] == p.heads * row);
  };
  bool has_octets = p.head_size % 8 == 0, is_dense = p.head_size <= 1 << 28;  // A row's bytes fit 32 bits
  for (const State* state : {&p.first, &p.second, &p.out}) {
    has_octets &= is_aligned(state->v);
    is_dense &= steps_by(state->v.stride, p.head_size) && (!state->s.data || steps_by(state->s.stride, 1));
  }
  const int threads_log2 = ceil_log2(std::min(p.head_size / (has_octets ? 8 : 1), 32));
  const MergeCall call = {uint32_t(p.rows),        uint32_t(p.head_size), threads_log2,     p.lse_base2,
                          p.out.s.data != nullptr, places_of(p, 0, 0),    Divisor(p.heads), p};
  const LaunchShape grid = {dim3(ceil_div<uint32_t>(p.rows, kThreads >> threads_log2)), kThreads};
  with_float_type(p.out.v.dtype, [&](auto dtype) {
    constexpr DType kDType = decltype(dtype)::value;
    if (!has_octets) return launch<merge_states_kernel<kDType, 1, false, false>>(gpu, grid, call);
    if (p.parts != 2) return launch<merge_states_kernel<kDType, 8, false, false>>(gpu, grid, call);
    if (!is_dense) return launch<merge_states_kernel<kDType, 8, true, false>>(gpu, grid, call);
    launch<merge_states_kernel<kDType, 8, true, true>>(gpu, grid, call);
  });
}

}  // namespace decodeops::attention
