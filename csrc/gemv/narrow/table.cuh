// The narrow kernel's table of the scales that go on a whole unit's sums: those of x, and those of blocks of
// weights. It comes to shared memory with x.
#pragma once

#include "gemv/narrow/call.cuh"

namespace decodeops::gemv {

// A line has a scale for each column of x, and then for each block that the panel meets. There is a line for
// each unit along K, or just one if no scale changes along it.
class ScaleTable {
  static constexpr int kBlocks = 8, kEntries = kMaxNarrowColumns + kBlocks;

 public:
  static constexpr int kLineBytes = kEntries * sizeof(float);

  // Warps take turns at the lines, and lanes at their entries.
  __device__ static void request(const NarrowCall& call, int batch, int first_row, int first_chunk,
                                 int warp) {
    const int entry = lane_id();
    if (entry >= kEntries) return;
    const bool is_of_x = entry < kMaxNarrowColumns;
    const Strided<const float, 3>& scales = is_of_x ? call.bytes.x_scales : call.bytes.block_scales;
    const int row = is_of_x ? entry : first_row / kScaleBlock + entry - kMaxNarrowColumns;
    const bool exists = is_of_x ? row < call.m : row * kScaleBlock < call.n;
#pragma unroll 1
    for (int line = warp; line < call.table_lines; line += kNarrowWarps) {
      const SharedAddress to = start(call) + line * kLineBytes + entry * sizeof(float);
      const int chunk = first_chunk + line;
      scales.data ? copy_async<4>(to, &element_at(scales, batch, row, chunk), exists && chunk < call.chunks)
                  : store_shared(to, 1.0f);
    }
  }

  __device__ ScaleTable(const NarrowCall& call, int first_row, int tile)
      : call_(call), row_(first_row % kScaleBlock + tile * kUnitRows + quad_id()) {}

  __device__ void next_tile() { row_ += kUnitRows; }

  template <int kBands>
  __device__ void add_scaled(float (&sums)[kBands][4], const float (&unit_sums)[kBands][4], int chunk) const {
    const SharedAddress line = start(call_) + chunk * call_.table_pitch;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto block = load_shared<float>(line + (kMaxNarrowColumns + (row_ + 8 * row) / kScaleBlock) * 4);
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        const auto x = load_shared<float2>(line + (8 * band + 2 * quad_lane()) * 4);
        sums[band][2 * row] = fmaf(unit_sums[band][2 * row], block * x.x, sums[band][2 * row]);
        sums[band][2 * row + 1] = fmaf(unit_sums[band][2 * row + 1], block * x.y, sums[band][2 * row + 1]);
      }
    }
  }

 private:
  __device__ static SharedAddress start(const NarrowCall& call) {
    return shared_address(dynamic_shared()) + call.table_offset;
  }

  const NarrowCall& call_;
  uint32_t row_;  // The lane's upper one, from the start of the panel's first block
};

}  // namespace decodeops::gemv
