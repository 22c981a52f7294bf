// The kernel for latent attention with few query rows, and its launcher. docs/attention-kernel.md explains
// it.
//
// A block serves up to 32 query rows and one share of the batch's keys. Four loader warps stream the keys
// through a ring, four scorer warps weigh them, and eight mixer warps add up the very same bytes as values.
#include <algorithm>

#include "attention/latent/loader.cuh"
#include "attention/latent/mixer.cuh"
#include "attention/latent/scorer.cuh"
#include "attention/splits.cuh"
#include "attention/unowned.cuh"
#include "device/launch.cuh"

namespace decodeops::attention {
namespace latent {
namespace {

constexpr int kThreads = 2 * kGroupThreads + kMixerWarps * kWarpSize;

// With 16 rows, a quarter of the registers are left for the merge to wait in. With 32, the mixers' sums
// need those that the loaders can spare.
template <class Shared>
constexpr int kRegisters = Shared::kRows == 16 && kIsHopper ? 96 : 128;

template <class Shared>
__global__ void __maxnreg__(kRegisters<Shared>)
    latent_decode_kernel(const __grid_constant__ DecodeCall call) {
  auto& ring = at<Shared>(dynamic_shared());
  const int warp = warp_id(), first_row = blockIdx.x * Shared::kRows;
  if (threadIdx.x == kGroupThreads) ring.init();
  if (warp < kStepTiles) {
    if constexpr (Shared::kRows == 32) change_registers<128, 80>();
    Loader<Shared>(call, ring, first_row, warp).run();
    if (warp == 0 && first_row == 0) write_unowned_tokens(call, blockIdx.y, 0);
  } else if (warp < 2 * kStepTiles) {
    Scorer<Shared>(call, ring, first_row, warp - kStepTiles).run();
  } else {
    if constexpr (Shared::kRows == 32) change_registers<128, 152>();
    Mixer<Shared>(call, ring, first_row, warp - 2 * kStepTiles).run(blockIdx.y);
  }
}

template <class Shared>
void launch_block(DecodeCall& call, const Gpu& gpu) {
  call.step_tiles = kStepTiles;
  call.stages =
      std::min(Shared::kMaxStages, (gpu.device.max_shared_bytes - Shared::bytes(0)) / Shared::kStageBytes);
  const int row_groups = plan_pieces(call, Shared::kRows);
  plan_whole_steps(call, row_groups, gpu.device);
  plan_splits(call, row_groups, gpu);
  // Rows vary fastest, so the blocks that read the same keys run together and meet in L2.
  launch<latent_decode_kernel<Shared>>(
      gpu, {dim3(row_groups, call.workers.value), kThreads, Shared::bytes(call.stages)}, call);
}

// A block grows only while two stages still fit beside its queries.
template <class Cache, bool kFp8Scores = false>
void launch_for(DecodeCall& call, const Gpu& gpu) {
  using Large = Ring<Cache, 32, kFp8Scores>;
  const bool is_large = call.q_heads * call.max_q_len > 16 && Large::bytes(2) <= gpu.device.max_shared_bytes;
  is_large ? launch_block<Large>(call, gpu) : launch_block<Ring<Cache, 16, kFp8Scores>>(call, gpu);
}

}  // namespace
}  // namespace latent

void launch_few_latent_rows(DecodeCall& call, const Gpu& gpu) {
  if (is_fp8(call.q.dtype)) return latent::launch_for<e4m3, true>(call, gpu);
  switch (call.v.dtype) {
    case DType::f16: return latent::launch_for<half>(call, gpu);
    case DType::e5m2: return latent::launch_for<e5m2>(call, gpu);
    case DType::bf16: return latent::launch_for<bfloat16>(call, gpu);
    default: return latent::launch_for<e4m3>(call, gpu);
  }
}

}  // namespace decodeops::attention
