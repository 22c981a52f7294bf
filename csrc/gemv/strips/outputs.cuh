// How a team of the strip kernel adds up its sums, and writes them.
#pragma once

#include "device/logistic.cuh"
#include "gemv/output.cuh"
#include "gemv/strips/call.cuh"

namespace decodeops::gemv {

// A lane's sums are quads of neighbouring outputs, for each tile and each of its rows of x.
template <int kTiles>
using StripSums = float4[kTiles][2];

template <int kTiles>
class PanelOutputs {
  using Sums = StripSums<kTiles>;
  static constexpr int kThreadRows = kTiles * kUnitRows / kWarpSize;  // At most

 public:
  struct PendingMaps {
    PendingAffine rows[kThreadRows];
  };

  __device__ PanelOutputs(const StripCall& call, const Panel& panel, int team, int member)
      : call_(call), panel_(panel), team_(team), member_(member) {}

  __device__ PendingMaps fetch_maps() const {
    PendingMaps pending;
    for_my_rows([&](int i, int row) { pending.rows[i].fetch(call_, panel_.batch, panel_.first_row + row); });
    return pending;
  }

  __device__ void keep(const PendingMaps& pending) const {
    for_my_rows([&](int i, int row) {
      maps()[row] = {pending.rows[i].alpha, pending.rows[i].bias.get(call_.bias, 0)};
    });
  }

  // All of the block's threads call it.
  __device__ void write(const Sums& sums) const {
    if (call_.members.value == 1 && call_.writes_quads) {
      __syncwarp();
      return for_each_quad(sums, [&](int m, int row, float4 sum) { write_quad(m, row, mapped(row, sum)); });
    }
    // In shared memory a member's quads are [tile, row of x, 4].
    for_each_quad(sums, [&](int m, int row, float4 sum) {
      store_shared(quad_at(member_, row / kUnitRows * call_.tile_quads.value + 4 * m + quad_lane()), sum);
    });
    __syncthreads();
    const int quads = ceil_div(panel_.rows, kUnitRows) * call_.tile_quads.value;
#pragma unroll 1
    for (int quad = thread(); quad < quads; quad += threads()) add_and_write(quad);
  }

 private:
  // In the team.
  __device__ int thread() const { return member_ * kWarpSize + lane_id(); }
  __device__ int threads() const { return call_.members.value * kWarpSize; }

  __device__ Affine* maps() const {
    return &at<Affine>(dynamic_shared() + call_.affine_offset) + team_ * kMostPanelRows;
  }

  __device__ SharedAddress quad_at(int member, int quad) const {
    return call_.ring(team_ * call_.members.value + member) + quad * sizeof(float4);
  }

  __device__ int64_t index(int m, int column) const {
    return panel_.batch * call_.out.stride[0] + m * call_.out.stride[1] + column;
  }

  template <class Visit>
  __device__ void for_my_rows(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      if (const int row = thread() + i * threads(); row < panel_.rows) visit(i, row);
    }
  }

  template <class Visit>
  __device__ void for_each_quad(const Sums& sums, Visit visit) const {
    const uint32_t first_m = pinned(dealt_row()), first_row = 4 * quad_lane();
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int band = i / kTiles, tile = i % kTiles;
      const int m = first_m + 2 * band, row = first_row + tile * kUnitRows;
      if (m < call_.m && row < panel_.rows) visit(m, row, sums[tile][band]);
    }
  }

  __device__ float4 mapped(int row, float4 sum) const {
    const Affine* map = maps() + row;
    return {map[0](sum.x), map[1](sum.y), map[2](sum.z), map[3](sum.w)};
  }

  __device__ void add_and_write(int quad) const {
    const int tile = call_.tile_quads.divide(quad), m = (quad - tile * call_.tile_quads.value) / 4;
    const int row = tile * kUnitRows + (quad & 3) * 4;
    if (m >= call_.m || row >= panel_.rows) return;
    float4 sum = {};
    add_each<4>(sum, call_.members.value,
                [&](int member) { return load_shared<float4>(quad_at(member, quad)); });
    const float4 values = mapped(row, sum);
    if (call_.writes_quads) return write_quad(m, row, values);
    float2 pair = {values.x, values.y};
#pragma unroll 1
    for (int first = row; first < row + 4; first += 2, pair = {values.z, values.w}) {
      write_one(m, first, call_.gated ? silu(pair.x) * pair.y : pair.x);
      if (!call_.gated) write_one(m, first + 1, pair.y);
    }
  }

  __device__ void write_quad(int m, int row, float4 values) const {
    const uint2 pairs = {pack(values.x, values.y, call_.out.dtype),
                         pack(values.z, values.w, call_.out.dtype)};
    at<uint64_t>(static_cast<uint16_t*>(call_.out.data) + index(m, panel_.first_row) + row) =
        bits_as<uint64_t>(pairs);
  }

  __device__ void write_one(int m, int row, float value) const {
    if (row >= panel_.rows) return;
    const int column = (panel_.first_row + row) >> call_.gated;
    const PendingFloat residual(call_.residual, column, m * call_.residual_row_stride);
    store_float(call_.out.data, index(m, column), call_.out.dtype, value + residual.get(call_.residual, 0));
  }

  const StripCall& call_;
  const Panel panel_;
  const int team_, member_;
};

}  // namespace decodeops::gemv
