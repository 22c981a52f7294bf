// A block's query rows in shared memory, and the rules that turn their scores into logits.
#pragma once

#include "attention/products.cuh"

namespace decodeops::attention {

// The query rows of a KV head run through its group of heads first, then through the request's tokens.
struct RowName {
  int q_token, head;

  __device__ RowName(const DecodeCall& call, int kv_head, int row)
      : q_token(call.group.divide(row)), head((kv_head - q_token) * call.group.value + row) {}
};

struct alignas(16) RowRules {
  float scale = 0;       // From a score to a base-2 logit
  float slope = 0;       // ALiBi, in base 2
  uint32_t visible = 0;  // Bit j: this row sees the request's j-th new key
  int position = 0;

  // A new key's position counts only the new keys that the row sees, which in a tree are its ancestors.
  __device__ float logit(const DecodeCall& call, int prefix, int key, float scaled_score) const {
    const int j = key - prefix;
    if (j >= kMaxQueryTokens || (j >= 0 && !(visible >> j & 1))) return -INFINITY;
    const int distance = position - (j < 0 ? key : prefix + __popc(visible & ((1u << j) - 1)));
    if (distance >= call.window) return -INFINITY;
    const float cap = call.soft_cap * kLog2E;
    const float capped = cap > 0 ? __fmul_rn(cap, tanhf(__fdividef(scaled_score, cap))) : scaled_score;
    return fmaf(-slope, static_cast<float>(distance), capped);
  }
};

// Whether every row sees every key of the tile, with its scaled score as its logit. Most tiles are so.
__device__ inline bool is_plain(const DecodeCall& call, const Request& request, int tile) {
  const int end = request.prefix() + (call.tree_mask.data ? 0 : 1);
  return call.soft_cap == 0 && !call.alibi_slopes.data && tile * kTileKeys >= request.length - call.window &&
         (tile + 1) * kTileKeys <= end;
}

template <class Cache, int kHeadSize, int kBands>
struct Queries {
  using Math = Products<Cache, kHeadSize, kBands>;
  static constexpr int kRows = kBands * kBandRows;

  RowRules rules[kRows];
  alignas(16) char rows[kRows][Math::kQueryPitch];

  // By the whole block, a warp to a row. Rows that the request lacks are zeros.
  __device__ void stage(const DecodeCall& call, const Request& request, int kv_head, int first_row,
                        int warp) {
#pragma unroll 1
    for (int row = warp; row < kRows; row += warp_count()) {
      const RowName name(call, kv_head, first_row + row);
      Octet q[kOctetsPerLane];
      RowRules row_rules;
      if (name.q_token < request.q_len) {
        const char* source = row_at(call.q, request.q_begin + name.q_token, name.head);
#pragma unroll
        for (int i = 0; i < kOctetsPerLane; ++i) {
          if (8 * octet(i) < call.head_size) q[i] = load_octet(source, octet(i), call.q.dtype);
        }
        row_rules = rules_for(call, request, kv_head, name);
        if constexpr (Math::kIsFp8) row_rules.scale *= fit_to_fp16(q);
      }
#pragma unroll
      for (int i = 0; i < kOctetsPerLane; ++i) {
        if (8 * octet(i) < kHeadSize) store_octet(rows[row], octet(i), Math::kQueryDType, q[i]);
      }
      if (lane_id() == 0) rules[row] = row_rules;
    }
  }

 private:
  static constexpr int kOctetsPerLane = ceil_div(kHeadSize, 8 * kWarpSize);

  __device__ static int octet(int i) { return i * kWarpSize + lane_id(); }

  __device__ static RowRules rules_for(const DecodeCall& call, const Request& request, int kv_head,
                                       RowName name) {
    const int j = lane_id();
    bool sees = j <= name.q_token;
    if (call.tree_mask.data)
      sees = j < request.q_len && element_at(call.tree_mask, request.q_begin + name.q_token, j);
    const uint32_t visible = __ballot_sync(kAllLanes, sees);
    return {call.sm_scale * kLog2E * load_float(call.k_scale, kv_head, 1),
            kLog2E * load_float(call.alibi_slopes, name.head, 0), visible,
            request.prefix() + max(__popc(visible), 1) - 1};
  }

  // FP8 widens cheaply only to fp16, so q joins it there. A power of two brings the row's largest value to
  // the top of fp16's range, which keeps every bf16 value within 2^-31 of it exact. Returns its inverse.
  __device__ static float fit_to_fp16(Octet (&q)[kOctetsPerLane]) {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 8 * kOctetsPerLane; ++i) largest = fmaxf(largest, fabsf(q[i / 8][i % 8]));
    const int excess = max(exponent_field(max_lanes(largest)) - (127 + 15), -126);
#pragma unroll
    for (int i = 0; i < 8 * kOctetsPerLane; ++i) q[i / 8][i % 8] *= power_of_two(127 - excess);
    return power_of_two(127 + excess);
  }
};

}  // namespace decodeops::attention
