// What the narrow kernel knows of a call.
#pragma once

#include <optional>

#include "gemv/activations.cuh"

namespace decodeops::gemv {

constexpr int kNarrowWarps = 16;
constexpr int kNarrowThreads = kNarrowWarps * kWarpSize;
constexpr int kMaxNarrowColumns = 16;

struct NarrowCall : Call {
  int columns = 0;  // Of the B operand
  int panel_rows = 0;

  int x_rows_log2 = 0;  // Warps load this many rows of x side by side
  Divisor warp_units;   // The length of a warp's run
  Divisor chunk_divisor, split_divisor;
  Divisor panel_quads;  // Groups of four rows

  // Shared memory holds the rings, x, the norm's weight, the scales, the warps' sums, the rows' affine maps,
  // the residual and the table of scales, in this order.
  int x_offset = 0, x_bytes = 0, x_pitch = 0, scales_offset = 0, sums_offset = 0, affine_offset = 0,
      shared_bytes = 0;
  int residual_offset = 0, residual_pitch = 0;
  int residual_bytes = 0;  // Of an element, or 0 if there is none
  float one_over_k = 0;
  int table_offset = 0, table_lines = 0, table_pitch = 0;

  // The usual call, which has a kernel of its own.
  bool is_lean() const { return splits == 1 && is_operand_already(*this); }
  bool can_normalize() const { return is_lean() && norm_weight.dtype == x.dtype; }
};

// What the shape of a launch depends on.
struct NarrowFormat {
  int unit_inputs, x_element_bytes;
  int lane_bytes;  // Of x, which a lane reads in one piece
  bool is_fp4, is_block_scaled;

  // With a second n8 tile of x, the many-rows mainloop is faster for all but 4-bit weights.
  constexpr int most_columns() const { return unit_inputs == 2 * kUnitRowBytes ? kMaxNarrowColumns : 8; }
  // Two bands of FP4 are bound by arithmetic, and their scales need the room more than the rings do.
  constexpr int stages(int bands) const { return bands > 1 && is_fp4 ? 1 : 2; }
  // Between columns of x, so that those that are read together share no bank.
  constexpr int x_padding() const { return 4 * lane_bytes; }
};

template <class Format>
constexpr NarrowFormat narrow_format() {
  if constexpr (kKeepsByteX<Format>) {
    return {Format::kInputs, 1, Format::kLaneBytes, false, true};
  } else {
    return {Format::kInputs, 2, 16, Format::kIsFp4, kIsBlockScaled<Format>};
  }
}

// The panels and splits that should finish soonest, or nothing if x does not fit.
std::optional<NarrowCall> plan_narrow(const Call& call, const NarrowFormat& format,
                                      const DeviceFacts& device);

}  // namespace decodeops::gemv
