// One warp's attention over the tiles that it has seen of a segment: the online softmax.
#pragma once

#include "attention/few_rows/products.cuh"

namespace decodeops::attention {

// A warp's result for one query row, on its way to the block's sum. Its size spreads rows over the banks.
template <int kHeadSize>
struct alignas(16) WarpResult {
  float values[kHeadSize];
  Softmax softmax;
};

template <class Cache, int kHeadSize, int kBands>
struct WarpState {
  using Math = Products<Cache, kHeadSize, kBands>;

  Softmax softmax[kBands][2];  // Each lane sums only its own keys until the end
  float out[kBands][Math::kBlocks][4] = {};

  // Turns logits into weights in place.
  __device__ void weigh(float (&logits)[kBands][4]) {
    bool exceeds = false;
#pragma unroll
    for (int i = 0; i < 4 * kBands; ++i) exceeds |= softmax[i / 4][i % 2].is_passed_by(logits[i / 4][i % 4]);
    if (__any_sync(kAllLanes, exceeds)) raise_references(logits);
#pragma unroll
    for (int i = 0; i < 4 * kBands; ++i)
      logits[i / 4][i % 4] = softmax[i / 4][i % 2].weigh(logits[i / 4][i % 4]);
  }

  __device__ void store(WarpResult<kHeadSize>* results, int rows) const {
#pragma unroll
    for (int i = 0; i < 2 * kBands; ++i) {
      const int band = i / 2, j = i % 2, row = band * kBandRows + 2 * quad_lane() + j;
      const float sum = sum_lanes<4>(softmax[band][j].sum);
      if (row >= rows) continue;
      if (quad_id() == 0) results[row].softmax = {softmax[band][j].reference, sum};
#pragma unroll
      for (int k = 0; k < 2 * Math::kBlocks; ++k) {
        results[row].values[Math::out_column(k / 2, k % 2)] = out[band][k / 2][k % 2 * 2 + j];
      }
    }
  }

 private:
  __device__ void raise_references(const float (&logits)[kBands][4]) {
#pragma unroll
    for (int i = 0; i < 2 * kBands; ++i) {
      const int band = i / 2, j = i % 2;
      const float factor = softmax[band][j].raise(max_lanes<4>(fmaxf(logits[band][j], logits[band][2 + j])));
#pragma unroll
      for (int block = 0; block < Math::kBlocks; ++block) {
        out[band][block][j] *= factor;
        out[band][block][2 + j] *= factor;
      }
    }
  }
};

}  // namespace decodeops::attention
