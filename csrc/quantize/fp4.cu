// quantize_fp4 and dequantize_fp4: to and from e2m1 codes with an e4m3 scale for every 16.
// The second also takes an E8M0 scale for every 32.
#include "device/e8m0.cuh"
#include "device/scaling.cuh"
#include "quantize/kernels.h"
#include "quantize/tiling.cuh"

namespace decodeops::quantize {
namespace {

constexpr float kLargestE2m1 = 6;

template <class Params>
struct Tiled : Params {
  Tiling tiling;
};

__device__ inline float from_e4m3(uint32_t byte) { return unpack<half>(fp8_to_halves<e4m3, 0, 1>(byte)).x; }

__device__ inline Octet decode(uint32_t codes, float scale) {
  uint32_t pairs[4];
  spread_e2m1<half>(pairs, codes);
  Octet values;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack<half>(pairs[i]);
    values[i] = pair.x * 0x1p14f * scale;
    values[i + 4] = pair.y * 0x1p14f * scale;
  }
  return values;
}

// Magnitudes step by 1/2 up to 2, by 1 up to 4, and by 2 up to 6. So a code is the least of three lines,
// and adding 2^23 rounds each of them to the nearest whole number, ties to even.
__device__ inline uint32_t nearest_code(float magnitude) {
  constexpr float kRounder = 0x1p23f;
  const auto line = [&](float slope, float offset) {
    return bits_as<uint32_t>(fmaf(magnitude, slope, kRounder + offset));
  };
  const uint32_t zero = bits_as<uint32_t>(kRounder);
  return min(min(line(2, 0), line(1, 2)), min(line(0.5f, 4), zero + 7)) - zero;
}

__device__ inline uint32_t encode(const Octet& values, float scale) {
  const float reciprocal = __fdividef(1, scale);
  uint32_t magnitudes = 0, signs = 0;
#pragma unroll
  for (int i = 7; i >= 0; --i) {
    magnitudes = 16 * magnitudes + nearest_code(divide(fabsf(values[i]), scale, reciprocal));
    signs = signs << 4 | bits_as<uint32_t>(values[i]) >> 28;
  }
  return scale > 0 ? select_bits(0x88888888, signs, magnitudes) : 0;
}

// The e4m3 scale of the block that this lane shares with its neighbour. It is NaN unless all 16 are finite.
__device__ inline uint32_t block_scale(const Octet& values) {
  const uint32_t largest = max_lanes<1, 2>(largest_magnitude(values));
  return pack_fp8(divide(bits_as<float>(largest), kLargestE2m1, 1 / kLargestE2m1), 0, DType::e4m3);
}

// Asking for four blocks leaves the registers to load all the rows at once.
template <DType kInput>
__global__ void __launch_bounds__(kThreads, 4)
    quantize_fp4_kernel(const __grid_constant__ Tiled<QuantizeFp4Params> p) {
  const Strip strip = p.tiling.strip();
  wait_for_prior_kernels();
  let_next_kernel_start();
  if (strip.first_row > strip.last_row) return;  // Whole warps, as the shuffles need

  Octet rows[kThreadRows];
#pragma unroll
  for (int r = 0; r < kThreadRows; ++r) rows[r] = load_octet(row_at(p.x, strip.row(r)), strip.octet, kInput);
  const float global_scale = p.global_scale ? *p.global_scale : 1;
#pragma unroll
  for (int r = 0; r < kThreadRows; ++r) {
#pragma unroll
    for (int i = 0; i < 8; ++i) rows[r][i] = __fmul_rn(rows[r][i], global_scale);
    const uint32_t scale = block_scale(rows[r]), codes = encode(rows[r], from_e4m3(scale));
    const int64_t octet = int64_t{strip.row(r)} * (p.k / 8) + strip.octet;
    if (r < strip.live_rows) p.codes[octet] = codes;
    if (r < strip.live_rows && strip.octet % 2 == 0) p.scales[octet >> 1] = static_cast<uint8_t>(scale);
  }
}

__global__ void __launch_bounds__(kThreads)
    dequantize_fp4_kernel(const __grid_constant__ Tiled<DequantizeFp4Params> p) {
  const Strip strip = p.tiling.strip();
  const int batch = blockIdx.y;
  wait_for_prior_kernels();

  uint32_t codes[kThreadRows], scales[kThreadRows];
  float alphas[kThreadRows];
#pragma unroll
  for (int r = 0; r < kThreadRows; ++r) {
    codes[r] = at<uint32_t>(&element_at(p.weight, batch, strip.row(r)) + 4 * strip.octet);
    scales[r] = element_at(p.scales, batch, strip.row(r), strip.octet >> (1 + p.has_e8m0_scales));
    alphas[r] = p.alpha.data ? element_at(p.alpha, batch, strip.row(r)) : 1;
  }
#pragma unroll
  for (int r = 0; r < kThreadRows; ++r) {
    Octet values = decode(codes[r], p.has_e8m0_scales ? from_e8m0(scales[r]) : from_e4m3(scales[r]));
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] *= alphas[r];
    if (r < strip.live_rows)
      store_octet(row_at(p.out, batch, strip.row(r)), strip.octet, p.out.dtype, values);
  }
}

}  // namespace

void quantize_fp4(const QuantizeFp4Params& params, const Gpu& gpu) {
  const Tiled<QuantizeFp4Params> tiled = {params, Tiling(params.m, params.k)};
  with_float_type(params.x.dtype, [&](auto input) {
    launch<quantize_fp4_kernel<decltype(input)::value>>(gpu, tiled.tiling.shape(), tiled);
  });
}

void dequantize_fp4(const DequantizeFp4Params& params, const Gpu& gpu) {
  const Tiled<DequantizeFp4Params> tiled = {params, Tiling(params.n, params.k)};
  launch<dequantize_fp4_kernel>(gpu, tiled.tiling.shape(params.batches), tiled);
}

}  // namespace decodeops::quantize
