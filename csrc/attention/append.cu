// append_kv: writes new keys and values to their cache slots.
#include "attention/kernels.h"
#include "device/launch.cuh"
#include "device/memory.cuh"

namespace decodeops::attention {
namespace {

constexpr int kThreads = 128;

// The grid is [token, slice of the token's octets, K or V].
__global__ void __launch_bounds__(kThreads) append_kv_kernel(const __grid_constant__ AppendParams p) {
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
  Octet x = load_octet(row_at(source, token, head), octet, source.dtype);
  if (scales.data) {
    const float scale = load_float(scales, head, 1);
    for (float& value : x.value) value /= scale;
  }
  if (slot < 0 || slot >= int64_t{p.page_count} * p.page_size) return;

  char* row = row_at(cache, slot / p.page_size, slot % p.page_size, head);
  if (is_fp8(cache.dtype)) {
    const auto word = [&](int i) {
      return pack_fp8(x[i], x[i + 1], cache.dtype) | pack_fp8(x[i + 2], x[i + 3], cache.dtype) << 16;
    };
    at<uint2>(row + 8 * octet) = {word(0), word(4)};
  } else {
    store_octet(row, octet, cache.dtype, x);
  }
}

}  // namespace

void append_kv(const AppendParams& params, const Gpu& gpu) {
  const dim3 grid(static_cast<uint32_t>(params.tokens),
                  ceil_div(params.kv_heads * params.head_size / 8, kThreads), 2);
  launch<append_kv_kernel>(gpu, {grid, kThreads}, params);
}

}  // namespace decodeops::attention
