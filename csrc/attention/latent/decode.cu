// The latent attention kernel and its launcher. docs/attention-kernel.md explains its shape.
//
// A block serves up to 64 query rows and one share of the batch's keys. Four loader warps stream the keys
// through a ring, four scorer warps weigh them, and eight mixer warps add up the very same bytes as values.
#include <algorithm>

#include "attention/latent/loader.cuh"
#include "attention/latent/merge.cuh"
#include "attention/latent/mixer.cuh"
#include "attention/latent/scorer.cuh"
#include "attention/splits.cuh"
#include "attention/unowned.cuh"
#include "device/launch.cuh"

namespace decodeops::attention {
namespace latent {
namespace {

constexpr int kMinRows = 16, kMaxRows = 64;
constexpr int kThreads = 2 * kGroupThreads + kMixerWarps * kWarpSize;

// Registers for each thread. With few rows, a quarter of them all are left for the merge to wait in. With
// many, the mixers' sums need those that the loaders can spare.
template <int kRows>
struct Registers {
  static constexpr int kAtLaunch = kRows == kMinRows && kIsHopper ? 96 : 128;
  static constexpr int kLoader = kRows == kMaxRows ? 48 : kAtLaunch;
  static constexpr int kScorer = kRows == kMaxRows ? 128 : kAtLaunch;
  static constexpr int kMixer = kRows == kMaxRows ? 168 : kAtLaunch;
};

template <class Cache, int kRows>
__global__ void __maxnreg__(Registers<kRows>::kAtLaunch)
    latent_decode_kernel(const __grid_constant__ LatentCall call) {
  using Budget = Registers<kRows>;
  auto& ring = at<Ring<Cache, kRows>>(dynamic_shared());
  const int warp = warp_id(), first_row = blockIdx.x * kRows;
  if (threadIdx.x == kGroupThreads) ring.init();
  if (warp < kStepTiles) {
    change_registers<Budget::kAtLaunch, Budget::kLoader>();
    Loader<Cache, kRows>(call, ring, first_row, warp).run();
    if (warp == 0 && first_row == 0) write_unowned_tokens(call, blockIdx.y, 0);
  } else if (warp < 2 * kStepTiles) {
    change_registers<Budget::kAtLaunch, Budget::kScorer>();
    Scorer<Cache, kRows>(call, ring, first_row, warp - kStepTiles).run();
  } else {
    change_registers<Budget::kAtLaunch, Budget::kMixer>();
    Mixer<Cache, kRows>(call, ring, first_row, warp - 2 * kStepTiles).run(blockIdx.y);
  }
}

// A block with more rows saves reading the keys again, but more blocks then share them, and leave more
// partial results. Only the batch hints at how many keys there are.
int most_rows(const DecodeCall& call) { return call.requests >= 32 ? kMaxRows : kMaxRows / 2; }

// A block grows only while two stages still fit beside its queries.
template <class Cache, int kRows = kMinRows>
void launch_decode(LatentCall& call, const Gpu& gpu) {
  const int rows = call.q_heads * call.max_q_len;
  if constexpr (kRows < kMaxRows) {
    if (std::min(rows, most_rows(call)) > kRows &&
        Ring<Cache, 2 * kRows>::bytes(2) <= gpu.device.max_shared_bytes)
      return launch_decode<Cache, 2 * kRows>(call, gpu);
  }
  using Shared = Ring<Cache, kRows>;
  call.math_warps = kStepTiles;
  call.stages =
      std::min(Shared::kMaxStages, (gpu.device.max_shared_bytes - Shared::bytes(0)) / Shared::kStageBytes);
  const int row_groups = ceil_div(rows, kRows);
  plan_splits(call, row_groups, gpu);
  // Rows vary fastest, so the blocks that read the same keys run together and meet in L2.
  launch<latent_decode_kernel<Cache, kRows>>(
      gpu, {dim3(row_groups, call.workers.value), kThreads, Shared::bytes(call.stages)}, call);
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
  latent::merge(call, gpu);
}

}  // namespace decodeops::attention
