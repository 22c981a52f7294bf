// Loads of a row's tokens, for any dtype and alignment. Past the row's end they give -inf.
#pragma once

#include "device/memory.cuh"
#include "device/warp.cuh"
#include "sampling/summary.h"

namespace decodeops::sampling {

constexpr int kLaneQuads = kLaneTokens / kQuadSize;

// A lane's quads in a tile are a warp apart.
__device__ inline int lane_quad(int tile, int i) { return (tile * kLaneQuads + i) * kWarpSize + lane_id(); }

// A lane to each 128 bytes.
__device__ inline void prefetch_tile(const FilterParams& params, int tile) {
  const int size = bytes_of(params.values.dtype), byte = 128 * lane_id();
  const int first = tile * kTileTokens * size + byte;
  if (byte < kTileTokens * size && first < params.columns * size)
    prefetch_line(row_at(params.values, blockIdx.x) + first);
}

// Loads runs of kRun tokens, a warp's worth of runs apart, from token `first` of this block's row. All loads
// are issued before any is converted. Runs that are aligned quads take one load each.
template <int kRun, int kCount>
__device__ inline void load_tokens(float (&values)[kCount], const FilterParams& params, int first) {
  const auto offset = [](int i) { return i / kRun * kRun * kWarpSize + i % kRun; };
  const DType dtype = params.values.dtype;
  const char* source = row_at(params.values, blockIdx.x) + first * bytes_of(dtype);
  const int remaining = params.columns - first;

  const auto load_bits = [&](auto padding) {
    using Element = decltype(padding);
    using Vector = std::conditional_t<sizeof(Element) == 4, uint4, uint2>;
    struct Quad {
      Element element[kQuadSize];
    };
    const auto* elements = reinterpret_cast<const Element*>(source);
    const bool is_whole = offset(kCount - 1) < remaining;
    if (kRun == kQuadSize && is_whole && reinterpret_cast<uintptr_t>(source) % sizeof(Vector) == 0) {
#pragma unroll
      for (int i = 0; i < kCount; i += kQuadSize) {
        const auto quad = bits_as<Quad>(at<Vector>(elements + offset(i)));
#pragma unroll
        for (int j = 0; j < kQuadSize; ++j) values[i + j] = bits_as<float>(uint32_t{quad.element[j]});
      }
    } else if (is_whole) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = bits_as<float>(uint32_t{elements[offset(i)]});
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        values[i] = bits_as<float>(uint32_t{offset(i) < remaining ? elements[offset(i)] : padding});
    }
  };
  const auto widen = [&](DType narrow) {
#pragma unroll
    for (float& value : values) value = unpack(bits_as<uint32_t>(value), narrow).x;
  };

  if (dtype == DType::f32) return load_bits(bits_as<uint32_t>(-INFINITY));
  load_bits(static_cast<uint16_t>(pack(-INFINITY, 0, dtype)));
  dtype == DType::f16 ? widen(DType::f16) : widen(DType::bf16);
}

}  // namespace decodeops::sampling
