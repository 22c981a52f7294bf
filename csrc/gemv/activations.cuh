// How x becomes the B operand.
#pragma once

#include "gemv/call.cuh"
#include "gemv/formats/bytes.cuh"
#include "gemv/formats/fp4.cuh"
#include "gemv/formats/int4.cuh"
#include "gemv/formats/plain.cuh"

namespace decodeops::gemv {

// Whether octets of x need only be put in order.
__host__ __device__ inline bool is_operand_already(const Problem& problem) {
  return bytes_of(problem.x.dtype) == 2;
}

template <class Format>
constexpr bool kTakesFp4 = std::is_same_v<Format, Fp4<half>>;

// Eight values of an FP4 x, on their way from memory. They are exact in fp16.
struct Fp4Octet {
  uint32_t codes = 0, scale = 0;

  __device__ void fetch(const Problem& p, int batch, int m, int octet) {
    codes = scale = 0;
    if (8 * octet >= p.k) return;
    codes = at<uint32_t>(row_at(p.x, batch, m) + 4 * octet);
    scale = element_at(p.x_scales, batch, m, octet / 2);
  }

  __device__ uint4 arranged() const {
    uint32_t pairs[4];
    spread_e2m1<half>(pairs, codes);
    const uint32_t scales = fp8_to_halves<e4m3, 0, 1>(scale * 0x101);
    for (uint32_t& pair : pairs)
      pair = multiply_pairs<half>(multiply_pairs<half>(pair, pair_of_powers<half>(14)), scales);
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
};

// Of a floating-point row of K values, through x_perm.
__device__ inline Octet load_permuted(const Problem& p, const void* row, DType dtype, int octet) {
  Octet x;
  if (8 * octet >= p.k) return x;
  if (p.x_perm.data) {
    PendingIndex sources[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) sources[i] = fetch_index(p.x_perm, 8 * octet + i);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int source = sources[i].get();
      x[i] = source >= 0 && source < p.k ? load_float(row, source, dtype) : NAN;
    }
  } else {
    x = load_octet(row, octet, dtype);
  }
  return x;
}

__device__ inline Octet load_x(const Problem& p, int batch, int m, int octet) {
  return load_permuted(p, row_at(p.x, batch, m), p.x.dtype, octet);
}

// Of an 8-bit x, without its scales.
__device__ inline Octet load_byte_x(const Problem& p, int batch, int m, int octet) {
  if (8 * octet >= p.k) return {};
  const char* row = row_at(p.x, batch, m);
  const auto widened = [&](uint2 bytes) {
    return unpack_octet(widen_octet<half>(bytes, p.x.dtype), DType::f16);
  };
  if (!p.x_perm.data) return widened(at<uint2>(row + 8 * octet));
  Octet x;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int source = load_index(p.x_perm, 8 * octet + i);
    x[i] = source >= 0 && source < p.k ? widened({at<uint8_t>(row + source), 0})[0] : NAN;
  }
  return x;
}

// Puts an octet of operands in the order that the format decodes weights in.
template <class Format>
__device__ inline uint4 arrange(uint4 x) {
  if constexpr (!Format::kInterleaved) return x;
  return {__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632), __byte_perm(x.y, x.w, 0x5410),
          __byte_perm(x.y, x.w, 0x7632)};
}

// Returns the leading bf16 term of x, and leaves the rest in x. Three add up to any fp32 value exactly.
__device__ inline Octet take_term(Octet& x) {
  Octet term = x;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    // Truncating cannot overflow, as rounding could.
    if (fabsf(x[i]) < INFINITY) term[i] = bits_as<float>(bits_as<uint32_t>(x[i]) & 0xFFFF0000);
    x[i] = fabsf(x[i]) < INFINITY ? x[i] - term[i] : 0;
  }
  return term;
}

// Sixteen lanes divide their 128 inputs by the power of two that brings the largest to 2^14, and return it.
// fp16 then holds every bf16 value down to 2^-31 of the largest exactly.
__device__ inline float rescale_for_fp16(Octet& x) {
  constexpr int kTop = 14, kBias = 127;
  float largest = 0;
  for (const float value : x.value) largest = max(largest, fabsf(value));
  const int field = max(1, exponent_field(max_lanes<1, 16>(largest)) - kTop);
  for (float& value : x.value) value *= power_of_two(2 * kBias - field);
  return power_of_two(field);
}

}  // namespace decodeops::gemv
