// append_latent: writes new latents, or an indexer's keys, to their cache slots.
#include "device/byte_codes.cuh"
#include "device/launch.cuh"
#include "device/warp.cuh"
#include "indexer/kernels.h"

namespace decodeops::indexer {
namespace {

// A block has a token. Its threads take an octet of x each, and its last warp takes the rotary part.
__global__ void append_latent_kernel(const __grid_constant__ AppendParams p) {
  constexpr int kGroupLanes = kCodeGroup / 8;
  const int64_t token = blockIdx.x;
  const bool is_rope = p.rope.data && warp_id() == warp_count() - 1;
  const Rows<1>& source = is_rope ? p.rope : p.x;
  const int octet = is_rope ? lane_id() : threadIdx.x;
  const bool is_live = 8 * octet < (is_rope ? PackedLatent::kRopeSize : p.size);
  wait_for_prior_kernels();
  let_next_kernel_start();

  const int slot = load_index(p.slots, token);
  const Octet x = is_live ? load_octet(row_at(source, token), octet, source.dtype) : Octet();
  const float scale = scale_for(max_lanes<1, kGroupLanes>(largest_magnitude(x)), false, p.power_of_two);
  const int page = slot / p.page_size, offset = slot % p.page_size;
  if (!is_live || slot < 0 || page >= p.page_count) return;

  char* const row = &element_at(is_rope ? p.ropes : p.values, page, offset);
  if (is_rope || !p.scales.data) return store_octet(row, octet, DType::bf16, x);
  at<uint2>(row + 8 * octet) = encode<false, false>(x, __frcp_rn(scale));
  if (octet % kGroupLanes == 0)
    at<float>(&element_at(p.scales, page, offset) + octet / kGroupLanes * 4) = scale;
}

}  // namespace

void append_latent(const AppendParams& params, const Gpu& gpu) {
  const int warps = ceil_div(params.size / 8, kWarpSize) + (params.rope.data != nullptr);
  launch<append_latent_kernel>(gpu, {dim3(params.tokens), warps * kWarpSize}, params);
}

}  // namespace decodeops::indexer
