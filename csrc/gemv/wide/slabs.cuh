// The wide kernel's x: a kernel of its own writes it out once, as slabs of B operands.
#pragma once

#include <algorithm>

#include "device/warpgroup.cuh"
#include "gemv/activations.cuh"

namespace decodeops::gemv {

constexpr int kSlabThreads = 256;

// A stage is 128 inputs, or a unit if that is shorter.
template <class Format>
constexpr int kStageInputs = std::min(128, Format::kInputs);

// Under a block-scaled format a stage ends with a scale for each column, padded to keep the next one aligned.
constexpr int kStageScaleBytes = 1024;

struct SlabCall : Call {
  int first_m = 0;    // Of this pass
  int bands = 0;      // Of 8 columns, in a column tile
  int tile_rows = 0;  // Of x, in a column tile
  int column_tiles = 0;
  int slab_stages = 0;
  int64_t tile_bytes = 0;  // Of the slabs of one column tile
  char* slabs = nullptr;   // [batch, column tile, slab]

  // Three terms get four columns, so that a row of x stays within two lanes.
  __host__ __device__ int columns_per_row() const { return terms == 1 ? 1 : 4; }

  __device__ char* slabs_of(int batch, int tile) const {
    return slabs + (int64_t{batch} * column_tiles + tile) * tile_bytes;
  }
};

// The grid is [slice of a row's octets, row of x, batch]. Columns past the last stay unwritten: a column of B
// reaches no other column of the product.
template <class Format>
__global__ void __launch_bounds__(kSlabThreads) write_slabs_kernel(const __grid_constant__ SlabCall call) {
  constexpr int kUnitOctets = Format::kInputs / 8;
  const int octet = blockIdx.x * kSlabThreads + threadIdx.x, m = blockIdx.y, batch = blockIdx.z;
  const int slot = octet / kUnitOctets * kUnitOctets + Format::slot_of(octet % kUnitOctets), round = slot / 4;
  wait_for_prior_kernels();
  let_next_kernel_start();  // Only now: wide_kernel reads the weights before its own wait
  if (octet >= call.chunks * kUnitOctets) return;

  char* slab = call.slabs_of(batch, m / call.tile_rows) + int64_t{round / 2} * 8 * call.bands * 128;
  if constexpr (kIsBlockScaled<Format>) {
    const int chunk = octet / kUnitOctets;
    slab += int64_t{chunk} * kStageScaleBytes;
    if (octet % kUnitOctets < call.terms) {
      const Strided<const float, 3>& scales = call.bytes.x_scales;
      const int column = m % call.tile_rows * call.columns_per_row() + octet % kUnitOctets;
      at<float>(slab + 2 * 8 * call.bands * 128 + column * sizeof(float)) =
          scales.data ? element_at(scales, batch, call.first_m + m, chunk) : 1;
    }
  }
  const auto write = [&](int term, uint4 arranged) {
    const uint32_t pairs[] = {arranged.x, arranged.y, arranged.z, arranged.w};
    const int column = m % call.tile_rows * call.columns_per_row() + term;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      at<uint32_t>(slab + Slab::offset(column, round % 2 * 4 + i) + slot % 4 * 4) = pairs[i];
  };
  if (kTakesFp4<Format> && call.x.dtype == DType::e2m1x2) {
    Fp4Octet x;
    x.fetch(call, batch, call.first_m + m, octet);
    return write(0, x.arranged());
  }
  constexpr bool kTakesByteX =
      kTakesInt8<Format> || (kIsBlockScaled<Format> && kIsHalf<typename Format::Operand>);
  Octet x = kTakesByteX && call.has_byte_x() ? load_byte_x(call, batch, call.first_m + m, octet)
                                             : load_x(call, batch, call.first_m + m, octet);
  for (int term = 0; term < call.terms; ++term) write(term, take_term<Format>(x));
}

}  // namespace decodeops::gemv
