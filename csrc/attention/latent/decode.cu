// The latent attention kernel and its launcher. docs/attention-kernel.md explains its shape.
//
// A block serves up to 64 query rows and one share of the batch's keys. Four scorer warps stream the keys
// through a ring and weigh them, and eight mixer warps add up the very same bytes as values.
#include <algorithm>

#include "attention/latent/mixer.cuh"
#include "attention/latent/scorer.cuh"
#include "attention/splits.cuh"
#include "attention/unowned.cuh"
#include "device/launch.cuh"

namespace decodeops::attention {
namespace latent {
namespace {

constexpr int kMinRows = 16, kMaxRows = 64;

// Where the sums allow, a quarter of the registers are left for merge_splits to wait in.
template <class Cache, int kRows>
__global__ void __maxnreg__(kRows == kMinRows && kIsHopper ? 128 : 168)
    latent_decode_kernel(const __grid_constant__ LatentCall call) {
  auto& ring = at<Ring<Cache, kRows>>(dynamic_shared());
  const int warp = warp_id(), first_row = blockIdx.x * kRows;
  if (threadIdx.x == 0) ring.init();
  if (warp < kScorerWarps) {
    Scorer<Cache, kRows>(call, ring, first_row, warp).run();
    if (warp == 0 && first_row == 0) write_unowned_tokens(call, blockIdx.y, 0);
  } else {
    Mixer<Cache, kRows>(call, ring, first_row, warp - kScorerWarps).run(blockIdx.y);
  }
}

// More rows in a block save reading the keys again, but only if two stages still fit beside their queries.
template <class Cache, int kRows = kMinRows>
void launch_decode(LatentCall& call, const Gpu& gpu) {
  const int rows = call.q_heads * call.max_q_len;
  if constexpr (kRows < kMaxRows) {
    if (rows > kRows && Ring<Cache, 2 * kRows>::bytes(2) <= gpu.device.max_shared_bytes)
      return launch_decode<Cache, 2 * kRows>(call, gpu);
  }
  using Shared = Ring<Cache, kRows>;
  call.math_warps = kScorerWarps;
  call.stages =
      std::min(Shared::kMaxStages, (gpu.device.max_shared_bytes - Shared::bytes(0)) / Shared::kStageBytes);
  const int row_groups = ceil_div(rows, kRows);
  plan_splits(call, row_groups, gpu);
  // Rows vary fastest, so the blocks that read the same keys run together and meet in L2.
  launch<latent_decode_kernel<Cache, kRows>>(
      gpu,
      {dim3(row_groups, call.workers.value), (kScorerWarps + kMixerWarps) * kWarpSize,
       Shared::bytes(call.stages)},
      call);
}

}  // namespace
}  // namespace latent

void decode_latent(const DecodeParams& params, const Rows<2>& q_rope, const Gpu& gpu) {
  latent::LatentCall call = {derive_call(params), q_rope};
  switch (params.v.dtype) {
    case DType::f16: latent::launch_decode<half>(call, gpu); break;
    case DType::bf16: latent::launch_decode<bfloat16>(call, gpu); break;
    case DType::e4m3: latent::launch_decode<e4m3>(call, gpu); break;
    default: latent::launch_decode<e5m2>(call, gpu);
  }
  merge_splits(call, gpu);
}

}  // namespace decodeops::attention
