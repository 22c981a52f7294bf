// A segment's query rows in shared memory, and the rules that turn their scores into logits.
#pragma once

#include "attention/products.cuh"
#include "attention/result.cuh"

namespace decodeops::attention {

struct alignas(16) RowRules {
  float scale = 0;       // From a score to a base-2 logit
  float slope = 0;       // ALiBi, in base 2
  uint32_t visible = 0;  // Bit j: this row sees the request's j-th new key
  int position = 0;

  // A new key's position counts only the new keys that the row sees, which in a tree are its ancestors.
  __device__ float logit(const DecodeCall& call, int prefix, int key, float score) const {
    const int j = key - prefix;
    const bool is_hidden = j >= kMaxQueryTokens || (j >= 0 && !(visible >> j & 1));
    const int distance = position - (j < 0 ? key : prefix + __popc(visible & ~(~0u << (j & 31))));
    return is_hidden || distance >= call.window ? -INFINITY
                                                : fmaf(-slope, static_cast<float>(distance), score);
  }
};

// The tiles in which every row sees every key, with no bias. Most are so.
struct PlainTiles {
  int first, end;

  __device__ PlainTiles(const DecodeCall& call, const Request& request)
      : first((request.length - call.window + kTileKeys - 1) >> 4),
        end(call.alibi_slopes.data ? 0 : (request.prefix() + (call.tree_mask.data ? 0 : 1)) >> 4) {
    static_assert(kTileKeys == 1 << 4);
  }

  __device__ bool contain(int tile) const { return first <= tile && tile < end; }
};

// The query rows of a KV head run through its group of heads first, then through the request's tokens.
template <class Cache, int kHeadSize, int kBands>
struct Queries {
  using Math = Products<Cache, kHeadSize, kBands>;
  static constexpr int kRows = kBands * kBandRows;

  RowRules rules[kRows];
  Destination destinations[kRows];
  alignas(16) char rows[kRows][Math::kQueryPitch];

  // By kThreads threads. Rows that the request lacks are zeros.
  template <int kThreads>
  __device__ void stage(const DecodeCall& call, const Request& request, int kv_head, int first_row,
                        int thread) {
    constexpr int kLanesPerRow = kThreads / kBandRows < 8 ? kThreads / kBandRows : 8;
    constexpr int kOctets = kHeadSize / 8 / kLanesPerRow;
#pragma unroll 1
    for (int row = thread / kLanesPerRow; row < kRows; row += kThreads / kLanesPerRow) {
      const int q_token = call.group.divide(first_row + row), token = request.q_begin + q_token;
      const int head = (kv_head - q_token) * call.group.value + first_row + row;
      const auto octet = [&](int i) { return i * kLanesPerRow + thread % kLanesPerRow; };
      const bool exists = q_token < request.q_len;

      typename Math::RawOctet raw[kOctets] = {};
      RowRules row_rules;
      if (exists) {
        const auto* source = reinterpret_cast<const typename Math::RawOctet*>(row_at(call.q, token, head));
#pragma unroll
        for (int i = 0; i < kOctets; ++i) {
          if (8 * octet(i) < call.head_size) raw[i] = source[octet(i)];
        }
        row_rules = rules_for(call, request, kv_head, q_token, head);
        if (thread % kLanesPerRow == 0) destinations[row] = destination_of(call, token, head);
      }
      if constexpr (Math::kIsFp8) row_rules.scale *= fit_to_fp16<kLanesPerRow>(raw, call.q.dtype);
#pragma unroll
      for (int i = 0; i < kOctets; ++i) Math::store_query(rows[row], octet(i), raw[i]);
      if (thread % kLanesPerRow == 0) rules[row] = row_rules;
    }
  }

 private:
  __device__ static RowRules rules_for(const DecodeCall& call, const Request& request, int kv_head,
                                       int q_token, int head) {
    uint32_t visible = (2u << q_token) - 1;
    if (call.tree_mask.data) {
      visible = 0;
#pragma unroll 4
      for (int j = 0; j < request.q_len; ++j) {
        visible |= uint32_t{element_at(call.tree_mask, request.q_begin + q_token, j) != 0} << j;
      }
    }
    return {call.sm_scale * kLog2E * load_float(call.k_scale, kv_head, 1),
            kLog2E * load_float(call.alibi_slopes, head, 0), visible,
            request.prefix() + max(__popc(visible), 1) - 1};
  }

  // FP8 widens cheaply only to fp16, so q joins it there. A power of two brings the row's largest value to
  // the top of fp16's range, which keeps every bf16 value within 2^-31 of it exact. Returns its inverse.
  template <int kLanesPerRow, int kOctets>
  __device__ static float fit_to_fp16(uint4 (&q)[kOctets], DType dtype) {
    if (dtype == DType::f16) return 1;
    float largest = 0;
#pragma unroll
    for (const uint4& pairs : q) {
      for (const float value : unpack_octet(pairs, DType::bf16).value) largest = fmaxf(largest, fabsf(value));
    }
    const int excess = max(exponent_field(max_lanes<1, kLanesPerRow>(largest)) - (127 + 15), -126);
#pragma unroll
    for (uint4& pairs : q) {
      Octet scaled = unpack_octet(pairs, DType::bf16);
      for (float& value : scaled.value) value *= power_of_two(127 - excess);
      pairs = pack_octet(scaled, DType::f16);
    }
    return power_of_two(127 + excess);
  }
};

}  // namespace decodeops::attention
