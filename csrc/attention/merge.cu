// merge_state and merge_states: combines attention over disjoint sets of keys.
#include <algorithm>

#include "attention/kernels.h"
#include "device/launch.cuh"
#include "device/memory.cuh"

namespace decodeops::attention {
namespace {

constexpr int kThreads = 128;

// One row's tensors. Parts after the first two follow at the call's steps.
template <class T>
struct Places {
  const T* v[2];
  const float* s[2];
  T* out;
  float* lse;
};

struct Shape {
  uint32_t rows;
  int pieces;  // In a row
  int threads_per_row_log2;
  bool lse_base2, has_lse;
};

// Two contiguous states. A small call is over so soon that reading strides would add a tenth to it.
template <class T, int kWidth>
struct DensePair : Shape {
  Places<T> first_row;

  static constexpr int parts = 2;
  static constexpr int64_t v_part_stride = 0, s_part_stride = 0;

  __device__ Places<T> places(uint32_t row) const {
    const Places<T>& at = first_row;
    const uint64_t element = uint64_t{row} * static_cast<uint32_t>(pieces * kWidth);
    return {{at.v[0] + element, at.v[1] + element},
            {at.s[0] + row, at.s[1] + row},
            at.out + element,
            at.lse + row};
  }
};

template <class T>
struct AnyStates : Shape {
  State first, second, out;
  Divisor heads;
  int parts;
  int64_t v_part_stride, s_part_stride;

  __host__ __device__ Places<T> places(uint32_t token, uint32_t head) const {
    const auto v = [&](const State& state) {
      return static_cast<T*>(state.v.data) + token * state.v.stride[0] + head * state.v.stride[1];
    };
    const auto s = [&](const State& state) { return &element_at(state.s, token, head); };
    return {{v(first), v(second)}, {s(first), s(second)}, v(out), s(out)};
  }

  __device__ Places<T> places(uint32_t row) const {
    return places(heads.divide(row), row - heads.divide(row) * heads.value);
  }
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
template <class T, int kWidth, bool kIsPair, class Call>
__global__ void __launch_bounds__(kThreads) merge_states_kernel(const __grid_constant__ Call call) {
  using Values = Piece<T, kWidth>;
  using Bits = typename Values::Bits;
  const uint32_t threads_per_row = 1u << call.threads_per_row_log2,
                 first_piece = threadIdx.x & (threads_per_row - 1);
  const uint32_t row =
      blockIdx.x * (kThreads >> call.threads_per_row_log2) + (threadIdx.x >> call.threads_per_row_log2);
  const bool is_live = row < call.rows;
  const Places<T> places = call.places(row);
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
      const Bits v[] = {at<Bits>(places.v[0] + v_offset),
                        at<Bits>((left > 1 ? places.v[1] : places.v[0]) + v_offset)};
      float s[] = {places.s[0][s_offset], left > 1 ? places.s[1][s_offset] : -INFINITY};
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
    at<Bits>(places.out + piece * kWidth) = Values::narrow(merged);
    lse = fmaf(__log2f(sum), call.lse_base2 ? 1 : kLn2, max);
  }

  __syncwarp();  // In place, the row's other threads must have read the old LSE
  if (is_live && first_piece == 0 && call.has_lse) *places.lse = lse;
}

bool is_dense(const State& state, const MergeParams& p) {
  const auto steps_by = [&](const int64_t (&stride)[2], int64_t row) {
    return (p.heads == 1 || stride[1] == row) && (p.tokens == 1 || stride[0] == p.heads * row);
  };
  return steps_by(state.v.stride, p.head_size) && (!state.s.data || steps_by(state.s.stride, 1));
}

template <class T, int kWidth = 16 / sizeof(T)>
void launch_merge(const MergeParams& p, const Gpu& gpu) {
  if constexpr (kWidth > 1) {
    const bool has_vectors =
        p.head_size % kWidth == 0 && is_aligned(p.first.v) && is_aligned(p.second.v) && is_aligned(p.out.v);
    if (!has_vectors) return launch_merge<T, 1>(p, gpu);
  }
  Shape shape = {static_cast<uint32_t>(p.tokens * p.heads), p.head_size / kWidth, 0, p.lse_base2,
                 p.out.s.data != nullptr};
  shape.threads_per_row_log2 = ceil_log2(std::min(shape.pieces, 32));
  const LaunchShape grid = {dim3(ceil_div<uint32_t>(shape.rows, kThreads >> shape.threads_per_row_log2)),
                            kThreads};
  const AnyStates<T> call = {shape,   p.first,         p.second,       p.out, Divisor(p.heads),
                             p.parts, p.v_part_stride, p.s_part_stride};

  if constexpr (kWidth > 1) {
    using Dense = DensePair<T, kWidth>;
    if (p.parts == 2 && is_dense(p.first, p) && is_dense(p.second, p) && is_dense(p.out, p)) {
      return launch<merge_states_kernel<T, kWidth, true, Dense>>(gpu, grid, Dense{shape, call.places(0, 0)});
    }
    if (p.parts == 2) return launch<merge_states_kernel<T, kWidth, true, AnyStates<T>>>(gpu, grid, call);
  }
  launch<merge_states_kernel<T, kWidth, false, AnyStates<T>>>(gpu, grid, call);
}

}  // namespace

void merge_states(const MergeParams& params, const Gpu& gpu) {
  MergeParams call = params;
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
