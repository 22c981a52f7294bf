// How a warp's accumulators become outputs: scales, bias, gate, residual, and the one rounding.
#pragma once

#include "device/logistic.cuh"
#include "gemv/many_rows/call.cuh"
#include "gemv/output.cuh"

namespace decodeops::gemv {

// For a warp's 16 weight rows and kN8 n8 tiles. Each step is a loop over all of a thread's columns under one
// uniform branch, so that its loads travel together and the options that are off cost nothing.
template <int kN8>
class Epilogue {
  static constexpr int kColumns = 2 * kN8;                           // Of a thread
  static constexpr int kLaneColumns = ceil_div(8 * kN8, kWarpSize);  // Whose facts a lane holds for its warp
  using Pairs = float2[kColumns];                                    // Two neighbours, or a gate and its up

 public:
  // Starts to load all but the residual.
  __device__ Epilogue(const TileCall& call, const WorkItem& item, int warp) : call_(call), item_(item) {
    const Scheduler& scheduler = call.scheduler;
    const int upper = row_of_quad(scheduler, warp, quad_id(), 0).in_matrix(scheduler, item),
              lower = row_of_quad(scheduler, warp, quad_id(), 1).in_matrix(scheduler, item);
    is_swapped_ = lower < upper, row_ = min(upper, lower);
    affine_[0].fetch(call, item.matrix, min(row_, call.n - 1));
    affine_[1].fetch(call, item.matrix, min(max(upper, lower), call.n - 1));
    if (call.input_scales.data) input_scale_ = element_at(call.input_scales, item.matrix);
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) {
      const int column = item.first_column + i * kWarpSize + lane_id(),
                m = column >> call.columns_per_row_log2;
      const bool exists = column < item.end_column && column == m << call.columns_per_row_log2;
      out_rows_[i] = !exists ? -1 : call.pairs ? call.pairs[column] : m;
      row_scales_[i] = exists && call.scales_rows ? element_at(call.bytes.x_scales, item.matrix, m, 0) : 0;
    }
  }

  __device__ void write(const float (&sums)[kN8][4]) const {
    Pairs values;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const float upper = sums[i / 2][i % 2], lower = sums[i / 2][2 + i % 2];
      values[i] = is_swapped_ ? float2{lower, upper} : float2{upper, lower};
    }
    if (call_.columns_per_row_log2) add_terms(values);
    if (call_.scales_rows) {
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        const float scale = of_column(row_scales_, i);
        values[i] = {values[i].x * scale, values[i].y * scale};
      }
    }
    const float scale = call_.output_scale * input_scale_;
    const Affine first = affine_[0].get(call_, scale), second = affine_[1].get(call_, scale);
    for (float2& value : values) value = {first(value.x), second(value.y)};
    if (call_.gated) {
      for (float2& value : values) value.x = __fmul_rn(silu(value.x), value.y);
    }
    call_.out.dtype == DType::f32 ? store<float>(values) : store<uint16_t>(values);
  }

 private:
  template <class T>
  __device__ static T of_column(const T (&by_lane)[kLaneColumns], int i) {
    return from_lane(by_lane[i / 8], i % 8 / 2 * 8 + 2 * quad_lane() + i % 2);
  }

  // An even lane has two terms of a row, and its neighbour the third.
  __device__ static void add_terms(Pairs& values) {
#pragma unroll
    for (int i = 0; i < kColumns; i += 2) {
      values[i] = {values[i].x + values[i + 1].x + __shfl_xor_sync(kAllLanes, values[i].x, 1),
                   values[i].y + values[i + 1].y + __shfl_xor_sync(kAllLanes, values[i].y, 1)};
    }
  }

  // Calls visit(i, address) for each of a thread's columns that is a row of the tensor.
  template <class Bits, class Visit>
  __device__ void for_each_row(Bits* tensor, int64_t row_stride, Visit visit) const {
    const bool exists = row_ < call_.scheduler.stack_rows;
    Bits* first = tensor + (call_.gated && !call_.scheduler.is_stacked ? row_ / 2 : row_);
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const int m = of_column(out_rows_, i);
      Bits* address = pinned(first + static_cast<uint32_t>(m) * row_stride);  // Or each gets a branch
      if (m >= 0 && exists) visit(i, address);
    }
  }

  __device__ float widen(float bits) const { return bits; }
  __device__ float widen(uint16_t bits) const { return unpack(bits, call_.out.dtype).x; }

  template <class Bits>
  __device__ void store(Pairs& values) const {
    const bool has_two = !call_.gated && row_ + 1 < call_.n;
    if (call_.residual.data) {
      Bits addends[kColumns][2] = {};
      for_each_row(static_cast<const Bits*>(call_.residual.data), call_.residual_row_stride,
                   [&](int i, const Bits* from) { addends[i][0] = from[0], addends[i][1] = from[has_two]; });
#pragma unroll
      for (int i = 0; i < kColumns; ++i)
        values[i] = {values[i].x + widen(addends[i][0]), values[i].y + widen(addends[i][1])};
    }
    Bits* out = static_cast<Bits*>(call_.out.data) + item_.x_matrix * call_.out.stride[0];
    const int64_t row_stride = static_cast<uint32_t>(call_.out.stride[1]);
    if constexpr (std::is_same_v<Bits, float>) {
      for_each_row(out, row_stride, [&](int i, float* to) {
        to[0] = values[i].x;
        if (has_two) to[1] = values[i].y;
      });
    } else {
      uint32_t pairs[kColumns];
#pragma unroll
      for (int i = 0; i < kColumns; ++i) pairs[i] = pack(values[i].x, values[i].y, call_.out.dtype);
      if (!call_.gated && call_.n % 2 == 0)
        return for_each_row(out, row_stride, [&](int i, Bits* to) { at<uint32_t>(to) = pairs[i]; });
      for_each_row(out, row_stride, [&](int i, Bits* to) {
        to[0] = static_cast<Bits>(pairs[i]);
        if (has_two) to[1] = static_cast<Bits>(pairs[i] >> 16);
      });
    }
  }

  const TileCall& call_;
  const WorkItem& item_;
  int row_;  // The lesser of a thread's two
  bool is_swapped_;
  PendingAffine affine_[2];
  float input_scale_ = 1;
  int out_rows_[kLaneColumns];  // -1 for none
  float row_scales_[kLaneColumns];
};

}  // namespace decodeops::gemv
