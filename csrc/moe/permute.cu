// moe_permute. A warp copies one slice of one row. The grid finishes a slice of every row before it starts
// the next, so a token's bytes are still in L2 when its other experts ask for them.
#include "device/launch.cuh"
#include "device/memory.cuh"
#include "device/warp.cuh"
#include "moe/kernels.h"

namespace decodeops::moe {
namespace {

constexpr int kMaxWarps = 4;
constexpr int kLaneWords = 4;
constexpr int kSliceWords = kLaneWords * kWarpSize;

struct Call : PermuteParams {
  Divisor per_token;
};

template <class Word>
__device__ inline Word repeated(uint32_t bits) {
  if constexpr (std::is_same_v<Word, uint4>) {
    return {bits, bits, bits, bits};
  } else {
    return static_cast<Word>(bits);
  }
}

template <class Word>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize) permute_kernel(const __grid_constant__ Call call) {
  warm_parameters(call);
  const int64_t row = int64_t{blockIdx.x} * warp_count() + threadIdx.x / kWarpSize;
  const int first = blockIdx.y * kSliceWords + lane_id(), words = call.row_bytes / sizeof(Word);
  Word* out = reinterpret_cast<Word*>(call.out + row * call.row_bytes) + first;
  wait_for_prior_kernels();
  let_next_kernel_start();
  if (row >= call.rows) return;

  const int pair = load_index(call.pairs, row), padding = call.tokens * call.top_k;
  const bool is_real = pair >= 0 && pair < padding;
  const Word* in = reinterpret_cast<const Word*>(&element_at(call.x, call.per_token.divide(pair))) + first;
  Word held[kLaneWords];
#pragma unroll
  for (int i = 0; i < kLaneWords; ++i) {
    held[i] = repeated<Word>(pair == padding ? 0 : ~0u);  // All ones are NaN in every float format
    if (is_real && first + i * kWarpSize < words) held[i] = in[i * kWarpSize];
  }
#pragma unroll
  for (int i = 0; i < kLaneWords; ++i) {
    if (first + i * kWarpSize < words) out[i * kWarpSize] = held[i];
  }
}

template <class Word>
void launch_permute(const Call& call, const Gpu& gpu) {
  const int slices = ceil_div<int>(call.row_bytes / sizeof(Word), kSliceWords);
  const int warps = int64_t{call.rows} * slices <= gpu.device.multiprocessors ? 1 : kMaxWarps;
  const dim3 grid(static_cast<uint32_t>(ceil_div<int64_t>(call.rows, warps)), slices);
  launch<permute_kernel<Word>>(gpu, {grid, warps * kWarpSize}, call);
}

}  // namespace

void moe_permute(const PermuteParams& params, const Gpu& gpu) {
  const Call call = {params, Divisor(params.top_k)};
  const uintptr_t offsets =
      reinterpret_cast<uintptr_t>(params.x.data) | params.x.stride[0] | params.row_bytes;
  if (offsets % sizeof(uint4) == 0) return launch_permute<uint4>(call, gpu);
  if (offsets % sizeof(uint32_t) == 0) return launch_permute<uint32_t>(call, gpu);
  launch_permute<uint8_t>(call, gpu);
}

}  // namespace decodeops::moe
