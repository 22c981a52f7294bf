// A warp's 16 queries over the tiles that it has seen: logits, and the online softmax.
//
// A lane holds two queries. Element [band][2 * i + j] of a product is query quad_id() + 8 * i, and column
// 8 * band + 2 * quad_lane() + j. Logits are in base 2.
#pragma once

#include "sparse/tile.cuh"

namespace decodeops::sparse {

constexpr int kKeyBands = kBlockKeys / 8;
using Scores = float[kKeyBands][4];

// What turns q . k into a logit.
struct LogitRules {
  float scale, cap, slope;  // No cap and no slope are 0
  int position;             // Among the keys, of the lane's first query
  bool causal;

  __device__ void apply(Scores& scores, const int* keys) const {
#pragma unroll
    for (int i = 0; i < 4 * kKeyBands; ++i) scores[i / 4][i % 4] *= scale;
    if (cap > 0) {
#pragma unroll
      for (int i = 0; i < 4 * kKeyBands; ++i) {
        scores[i / 4][i % 4] = cap * tanhf(__fdividef(scores[i / 4][i % 4], cap));
      }
    }
    const uint2 pair = at<uint2>(keys + 2 * lane_id());
    const bool hides_a_key = max(pair.x, pair.y) >= key_limit(position - quad_id());
    if (!__any_sync(kAllLanes, hides_a_key || slope != 0)) return;

#pragma unroll
    for (int column = 0; column < 2 * kKeyBands; ++column) {
      const int band = column / 2, j = column % 2;
      const int key = keys[8 * band + 2 * quad_lane() + j];
      const float if_hidden = key == kBadToken ? NAN : -INFINITY;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float& logit = scores[band][2 * i + j];
        logit = fmaf(-slope, fabsf(static_cast<float>(position + 8 * i - key)), logit);
        if (static_cast<unsigned>(key) >= key_limit(position + 8 * i)) logit = if_hidden;
      }
    }
  }

 private:
  __device__ unsigned key_limit(int query) const { return causal ? max(query + 1, 0) : kMaxLength; }
};

template <class T, int kHeadSize>
struct Softmax {
  static constexpr int kBands = kHeadSize / 8;
  // Weights are at most 1. Scaling them up keeps the small ones of a long context inside fp16's range.
  static constexpr float kWeightScale = kIsHalf<T> ? 16384 : 1;

  float max[2] = {-FLT_MAX, -FLT_MAX};  // Finite, so that a tile with no visible key makes no NaN
  float sum[2] = {};                    // Of 2^(logit - max), over the lane's own keys until the end
  float out[kBands][4] = {};

  // Gives a tile's weights as the A operand of `out += weights * values`, and rescales `out` to suit them.
  __device__ void weigh(Scores& logits, uint32_t (&weights)[kKeyBands / 2][4]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float highest = max[i];
#pragma unroll
      for (auto& band : logits) highest = fmaxf(highest, fmaxf(band[2 * i], band[2 * i + 1]));
      highest = max_lanes<1, 4>(highest);
      const float factor = fast_exp2(max[i] - highest);
      max[i] = highest;
      sum[i] *= factor;
#pragma unroll
      for (auto& band : out) band[2 * i] *= factor, band[2 * i + 1] *= factor;
#pragma unroll
      for (int band = 0; band < kKeyBands; ++band) {
        const float first = fast_exp2(logits[band][2 * i] - highest);
        const float second = fast_exp2(logits[band][2 * i + 1] - highest);
        sum[i] += first + second;
        weights[band / 2][band % 2 * 2 + i] = pack<T>(first * kWeightScale, second * kWeightScale);
      }
    }
  }

  // Writes the results of the warp's first `queries` queries, from `first_token` on.
  __device__ void store(const AttentionParams& params, int request, int first_token, int head,
                        int queries) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int query = quad_id() + 8 * i;
      const float total = sum_lanes<1, 4>(sum[i]);
      if (query >= queries) continue;
      const bool is_empty = total == 0;
      const float factor = 1 / (total * kWeightScale);
      auto* pairs = reinterpret_cast<uint32_t*>(row_at(params.out, request, first_token + query, head));
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        const uint32_t pair = pack<T>(out[band][2 * i] * factor, out[band][2 * i + 1] * factor);
        if (8 * band < params.head_size) pairs[4 * band + quad_lane()] = is_empty ? 0 : pair;
      }
      if (params.lse.data && quad_lane() == 0) {
        element_at(params.lse, request, first_token + query, head) =
            (max[i] + log2f(total)) * (params.lse_base2 ? 1 : kLn2);
      }
    }
  }
};

}  // namespace decodeops::sparse
