// The wide kernel's outputs, where they are gated, have a residual, or lack the scales of an INT8 x.
#pragma once

#include "device/logistic.cuh"
#include "gemv/wide/slabs.cuh"

namespace decodeops::gemv {

// Of each band a thread has weight rows n and n + 8, for two rows of x, or at most one if x is fp32.
class FusedOutputs {
 public:
  struct Residual {
    PendingFloat values[4];
  };

  __device__ FusedOutputs(const SlabCall& call, int column_tile, int n)
      : call_(call),
        first_m_(call.first_m + column_tile * call.tile_rows),
        rows_(min(call.tile_rows, call.m - column_tile * call.tile_rows)),
        n_(n) {}

  __device__ Residual fetch(int band) const {
    Residual residual;
    if (!call_.residual.data) return residual;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Place at = place(band, i);
      if (at.exists) residual.values[i] = {call_.residual, at.column, at.m * call_.residual_row_stride};
    }
    return residual;
  }

  __device__ float4 scaled_by_row(int band, float4 sums) const {
    const auto scale = [&](int i) {
      return element_at(call_.bytes.x_scales, 0, min(place(band, i).m, first_m_ + rows_ - 1), 0);
    };
    const float first = scale(0), second = scale(1);
    return {sums.x * first, sums.y * second, sums.z * first, sums.w * second};
  }

  // The whole warp calls it: a gate's partner is the next weight row, four lanes on.
  __device__ void write(int band, const float (&values)[4], const Residual& residual) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float addend = residual.values[i].get(call_.residual, 0);
      const float value = call_.gated
                              ? fmaf(silu(values[i]), __shfl_xor_sync(kAllLanes, values[i], 4), addend)
                              : values[i] + addend;
      const Place at = place(band, i);
      if (at.exists)
        store_float(call_.out.data, at.m * call_.out.stride[1] + at.column, call_.out.dtype, value);
    }
  }

 private:
  struct Place {
    bool exists;
    int m, column;
  };

  __device__ Place place(int band, int i) const {
    const int operand_column = 8 * band + 2 * quad_lane() + i % 2, n = n_ + i / 2 * 8;
    const int m = call_.terms == 1 ? operand_column : operand_column / 4;
    const bool is_spare = (call_.terms > 1 && operand_column % 4 != 0) || (call_.gated && n % 2 != 0);
    return {!is_spare && m < rows_ && n < call_.n, first_m_ + m, n >> call_.gated};
  }

  const SlabCall& call_;
  const int first_m_, rows_, n_;
};

}  // namespace decodeops::gemv
