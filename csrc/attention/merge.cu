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
  Divisor heads_divisor;
};

// kVector: rows are whole, aligned octets. Otherwise a thread moves one element at a time.
template <bool kVector>
struct Columns {
  static constexpr int kWidth = kVector ? 8 : 1;

  __device__ static Octet load(const void* row, int i, DType dtype) {
    return kVector ? load_octet(row, i, dtype) : Octet{{load_float(row, i, dtype)}};
  }

  __device__ static void store(void* row, int i, DType dtype, const Octet& x) {
    kVector ? store_octet(row, i, dtype, x) : store_float(row, i, dtype, x[0]);
  }
};

// Takes the parts two at a time, and loads values and LSEs together, so merge_state is one trip to memory.
template <bool kVector>
__global__ void __launch_bounds__(kThreads) merge_states_kernel(const __grid_constant__ MergeCall call) {
  using Io = Columns<kVector>;
  const int threads_per_row = 1 << call.threads_per_row_log2,
            first_column = threadIdx.x & (threads_per_row - 1);
  const int64_t row = (int64_t{blockIdx.x} * kThreads + threadIdx.x) >> call.threads_per_row_log2;
  const int64_t token =
      row <= INT32_MAX ? call.heads_divisor.divide(static_cast<int>(row)) : row / call.heads;
  const int head = static_cast<int>(row - token * call.heads);
  const bool is_live = token < call.tokens;
  const DType dtype = call.out.v.dtype;
  const float to_base2 = call.lse_base2 ? 1 : kLog2E;
  wait_for_prior_kernels();
  let_next_kernel_start();

  float lse = 0;
  const int columns = call.head_size / Io::kWidth;
  for (int column = first_column; is_live && column < max(columns, 1); column += threads_per_row) {
    float max = -FLT_MAX, sum = 0;
    Octet total;
    for (int first = 0; first < call.parts; first += 2) {
      float s[2] = {-INFINITY, -INFINITY};
      Octet v[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int64_t part = first + i;
        if (part == call.parts) break;
        const State& state = i == 1 && call.second.s.data ? call.second : call.first;
        s[i] = (&element_at(state.s, token, head))[part * call.s_part_stride];
        if (column == columns) continue;
        v[i] = Io::load(row_at(state.v, token, head) + part * call.v_part_stride * bytes_of(dtype), column,
                        dtype);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (fabsf(s[i]) == INFINITY) continue;  // Empty, whatever its values hold
        const float new_max = fmaxf(max, s[i]);
        const float kept = fast_exp2((max - new_max) * to_base2),
                    weight = fast_exp2((s[i] - new_max) * to_base2);
        max = new_max;
        sum = fmaf(sum, kept, weight);
#pragma unroll
        for (int j = 0; j < Io::kWidth; ++j) total[j] = fmaf(total[j], kept, v[i][j] * weight);
      }
    }
    const float factor = sum == 0 ? 0 : __frcp_rn(sum);
#pragma unroll
    for (int j = 0; j < Io::kWidth; ++j) total[j] *= factor;
    if (column < columns) Io::store(row_at(call.out.v, token, head), column, dtype, total);
    lse = fmaf(log2f(sum), call.lse_base2 ? 1 : kLn2, max);
  }

  __syncwarp();  // In place, the row's other threads must have read the old LSE
  if (is_live && first_column == 0 && call.out.s.data) element_at(call.out.s, token, head) = lse;
}

}  // namespace

void merge_states(const MergeParams& params, const Gpu& gpu) {
  const bool vector = params.head_size % 8 == 0 && is_aligned(params.first.v) &&
                      is_aligned(params.second.v) && is_aligned(params.out.v) &&
                      params.v_part_stride * bytes_of(params.out.v.dtype) % 16 == 0;
  MergeCall call;
  static_cast<MergeParams&>(call) = params;
  call.heads_divisor = Divisor(params.heads);
  const int columns = vector ? params.head_size / 8 : params.head_size;
  while ((1 << call.threads_per_row_log2) < std::min(columns, 32)) ++call.threads_per_row_log2;

  const int64_t threads = params.tokens * params.heads << call.threads_per_row_log2;
  const LaunchShape shape = {dim3(static_cast<uint32_t>(ceil_div<int64_t>(threads, kThreads))), kThreads};
  vector ? launch<merge_states_kernel<true>>(gpu, shape, call)
         : launch<merge_states_kernel<false>>(gpu, shape, call);
}

}  // namespace decodeops::attention
