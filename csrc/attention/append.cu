// append_kv: writes new keys and values to their cache slots.
#include "attention/kernels.h"
#include "device/cache.cuh"
#include "device/launch.cuh"

namespace decodeops::attention {
namespace {

constexpr int kThreads = 128;

// The grid is [token, slice of the token's octets, K or V].
__global__ void __launch_bounds__(kThreads) append_kv_kernel(const __grid_constant__ CacheWrite p) {
  const bool is_value = blockIdx.z == 1;
  const Rows<2>& source = is_value ? p.v : p.k;
  const Rows<3>& cache = is_value ? p.v_cache : p.k_cache;
  const Floats& scales = is_value ? p.v_scale : p.k_scale;
  const int64_t token = blockIdx.x;
  const int index = blockIdx.y * kThreads + threadIdx.x;
  const int head = index / (p.head_size / 8), octet = index % (p.head_size / 8);
  wait_for_prior_kernels();
  let_next_kernel_start();
  if (head >= p.kv_heads) return;

  const int64_t slot = load_wide_index(p.slots, token);
  const PendingFloat scale(scales, head);
  const Octet x = load_octet(row_at(source, token, head), octet, source.dtype);
  if (char* row = cache_row(p, cache, slot, head))
    store_in_cache(row, octet, cache.dtype, x, scale.get(scales, 1));
}

}  // namespace

void append_kv(const CacheWrite& write, const Gpu& gpu) {
  const dim3 grid(static_cast<uint32_t>(write.tokens),
                  ceil_div(write.kv_heads * write.head_size / 8, kThreads), 2);
  launch<append_kv_kernel>(gpu, {grid, kThreads}, write);
}

}  // namespace decodeops::attention
