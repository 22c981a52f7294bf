// The kernel for few rows of an 8-bit x, under weights of the same type.
//
// A block takes a panel of weight rows, and each of its warps some strips of 128 inputs, from the top of the
// panel to its bottom. So no warp needs another's x, and none waits for another until they add up their sums.
#pragma once

#include "device/cluster_inbox.cuh"
#include "device/logistic.cuh"
#include "gemv/output.cuh"
#include "gemv/strips/operands.cuh"
#include "gemv/strips/stream.cuh"

namespace decodeops::gemv {

constexpr int kStripWarps = 12;  // At most
constexpr int kStripStages = 4;

// The grid is [panel, split, batch]. A member's sums are quads of neighbouring outputs, [tile, row of x, 4].
template <template <int> class Strip, int kXUnits>
class StripBlock {
  using Stream = StripStream<kXUnits, kStripStages>;
  using Words = typename Stream::Words;

 public:
  __device__ explicit StripBlock(const StripCall& call)
      : call_(call),
        first_row_(blockIdx.x * call.panel_rows),
        rows_(min(call.panel_rows, call.n - first_row_)) {}

  __device__ void run() const {
    const int thread = threadIdx.x, warp = warp_id();
    const int team = call_.members.divide(warp), member = warp - team * call_.members.value;
    Stream stream(call_, {batch(), first_row_, rows_, team, split() * call_.members.value + member},
                  shared_address(dynamic_shared()) + warp * Stream::kRingBytes);
    stream.start();
    if (call_.splits > 1) {
      if (split() == 0 && thread == 0) expect_from_cluster(landed(), (call_.splits - 1) * quads());
      meet_cluster();
    }
    PendingAffine pending;
    if (thread < rows_) pending.fetch(call_, batch(), first_row_ + thread);
    Quad quad = find_quad(thread);  // While the first units are on their way

    multiply(stream, member);
    if (thread < rows_) affine(thread) = {pending.alpha, pending.bias.get(call_.bias, 0)};
    __syncthreads();
#pragma unroll 1
    for (; quad.number < quads(); quad = find_quad(quad.number + blockDim.x)) finish(quad);
    if (call_.splits > 1) meet_cluster();  // No block leaves while sums are on their way
  }

 private:
  struct Quad {
    int number, m, row;
    uint16_t* out;  // Where the first goes, if the call writes quads
  };

  __device__ static int split() { return blockIdx.y; }
  __device__ static int batch() { return blockIdx.z; }
  __device__ int quads() const { return ceil_div(rows_, kUnitRows) * call_.tile_quads.value; }
  __device__ int64_t out_row(int m) const { return batch() * call_.out.stride[0] + m * call_.out.stride[1]; }

  __device__ Quad find_quad(int number) const {
    const int tile = call_.tile_quads.divide(number), m = (number - tile * call_.tile_quads.value) / 4;
    const int row = tile * kUnitRows + (number & 3) * 4;
    return {number, m, row, pinned(static_cast<uint16_t*>(call_.out.data) + out_row(m) + first_row_ + row)};
  }

  // In the sums or the inbox, which have the quads of one member or block after those of another.
  __device__ SharedAddress quad_at(int offset, int owner, int quad) const {
    return shared_address(dynamic_shared()) + offset + owner * call_.sums_bytes + quad * sizeof(float4);
  }

  __device__ Affine& affine(int row) const {
    return (&at<Affine>(dynamic_shared() + call_.affine_offset))[row];
  }
  __device__ Barrier& landed() const { return at<Barrier>(dynamic_shared() + call_.barrier_offset); }

  __device__ void multiply(Stream& stream, int member) const {
    const SharedAddress totals = pinned(quad_at(call_.sums_offset, member, lane_id()));
    const uint32_t row_in_block = pinned(first_row_ % kScaleBlock + 4 * quad_lane());
    const int live_rows = pinned(call_.m - quad_id());  // Of x, from the lane's first on
    Strip<kXUnits> strip;
    StripScales scales[kXUnits];
    const auto take_x = [&](int unit, const Words& words, const StripScales& of_unit) {
#pragma unroll
      for (int i = 0; i < kXUnits; ++i) {
        if (kXUnits == 1 || i == unit) strip.set(i, words), scales[i] = of_unit;
      }
    };
    stream.for_each(take_x, [&](int tile, bool is_first_strip, const Words& words) {
      const float block = from_lane(scales[0].block, (row_in_block + tile * kUnitRows) / kScaleBlock);
      const auto total_at = [&](int band) {
        return totals + (tile * call_.tile_quads.value + band * kWarpSize) * sizeof(float4);
      };
      float4 before[2 * kXUnits] = {};
#pragma unroll
      for (int band = 0; band < 2 * kXUnits; ++band) {
        if (!is_first_strip && 8 * band < live_rows) before[band] = load_shared<float4>(total_at(band));
      }
      float sums[kXUnits][2][4] = {};
      strip.multiply(sums, words);
#pragma unroll
      for (int band = 0; band < 2 * kXUnits; ++band) {
        const float scale = block * (band % 2 == 0 ? scales[band / 2].upper : scales[band / 2].lower);
        const float *first = &sums[band / 2][0][band % 2 * 2], *second = &sums[band / 2][1][band % 2 * 2];
        const float4 total = {fmaf(first[0], scale, before[band].x), fmaf(first[1], scale, before[band].y),
                              fmaf(second[0], scale, before[band].z), fmaf(second[1], scale, before[band].w)};
        if (8 * band < live_rows) store_shared(total_at(band), total);
      }
    });
  }

  // The first block of a cluster writes the outputs.
  __device__ void finish(const Quad& quad) const {
    float4 sum = {};
    add_each<4>(sum, call_.members.value, [&](int member) {
      return load_shared<float4>(quad_at(call_.sums_offset, member, quad.number));
    });
    const Affine maps[] = {affine(quad.row), affine(quad.row + 1), affine(quad.row + 2),
                           affine(quad.row + 3)};
    if (call_.splits > 1) {
      if (split() > 0)
        return send_to_block(quad_at(call_.inbox_offset, split() - 1, quad.number), 0, sum, landed());
      landed().wait(0);
      add_each<1>(sum, call_.splits - 1, [&](int block) {
        return load_shared<float4>(quad_at(call_.inbox_offset, block, quad.number));
      });
    }
    float2 pair = {maps[0](sum.x), maps[1](sum.y)};
    const float2 next = {maps[2](sum.z), maps[3](sum.w)};
    if (call_.writes_quads) {
      const DType dtype = call_.out.dtype;
      if (quad.row < rows_) at<uint2>(quad.out) = {pack(pair.x, pair.y, dtype), pack(next.x, next.y, dtype)};
      return;
    }
#pragma unroll 1
    for (int row = quad.row; row < quad.row + 4; row += 2, pair = next) {
      store(quad.m, row, call_.gated ? silu(pair.x) * pair.y : pair.x);
      if (!call_.gated) store(quad.m, row + 1, pair.y);
    }
  }

  __device__ void store(int m, int row, float value) const {
    if (row >= rows_) return;
    const int column = (first_row_ + row) >> call_.gated;
    const PendingFloat residual(call_.residual, column, m * call_.residual_row_stride);
    store_float(call_.out.data, out_row(m) + column, call_.out.dtype,
                value + residual.get(call_.residual, 0));
  }

  const StripCall& call_;
  const int first_row_, rows_;
};

template <template <int> class Strip, int kXUnits>
__global__ void __launch_bounds__(kStripWarps* kWarpSize)
    strips_kernel(const __grid_constant__ StripCall call) {
  warm_parameters(call);
  StripBlock<Strip, kXUnits>(call).run();
}

}  // namespace decodeops::gemv
