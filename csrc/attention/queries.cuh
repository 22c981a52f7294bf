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

// The mask row of one of a request's query tokens.
__device__ inline uint32_t visible_keys(const DecodeCall& call, const Request& request, int q_token) {
  if (!call.tree_mask.data) return (2u << q_token) - 1;
  uint32_t visible = 0;
#pragma unroll 4
  for (int j = 0; j < request.q_len; ++j) {
    visible |= uint32_t{element_at(call.tree_mask, request.q_begin + q_token, j) != 0} << j;
  }
  return visible;
}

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

// FP8 widens cheaply only to fp16, so a bf16 query joins it there. A power of two brings a row's largest
// value to the top of fp16's range, which keeps every value within 2^-31 of it exact.
template <int kLanesPerRow>
class Fp16Fit {
 public:
  // Each lane shows all its octets of the row, and then the lanes agree.
  __device__ void show(uint4 pairs) {
    for (const float value : unpack_octet(pairs, DType::bf16).value) largest_ = fmaxf(largest_, fabsf(value));
  }

  __device__ void agree() {
    excess_ = max(exponent_field(max_lanes<1, kLanesPerRow>(largest_)) - (127 + 15), -126);
  }

  __device__ uint4 convert(uint4 pairs) const {
    Octet scaled = unpack_octet(pairs, DType::bf16);
    for (float& value : scaled.value) value *= power_of_two(127 - excess_);
    return pack_octet(scaled, DType::f16);
  }

  __device__ float factor_on_scores() const { return power_of_two(127 + excess_); }

 private:
  float largest_ = 0;
  int excess_ = 0;
};

template <class Math, int kRows>
struct Queries {
  RowRules rules[kRows];
  Destination destinations[kRows];
  alignas(16) char rows[kRows][Math::kQueryPitch];
};

// Brings one segment's queries after another to shared memory, by one warp. The query rows of a KV
// head run through its group of heads first, then through the request's tokens. Missing rows are zeros.
template <class Math, int kHeadSize, int kRows>
class QueryLoader {
  static constexpr int kLanesPerRow = 4, kOctets = kHeadSize / 8 / kLanesPerRow;
  static constexpr int kRowsPerPass = kWarpSize / kLanesPerRow, kPasses = kRows / kRowsPerPass;
  using RawOctet = typename Math::RawOctet;

 public:
  __device__ QueryLoader(const DecodeCall& call, int kv_head, int first_row)
      : call_(call), kv_head_(kv_head) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      Row& row = rows_[pass];
      row.q_token = call.group.divide(first_row + index(pass));
      row.head = (kv_head - row.q_token) * call.group.value + first_row + index(pass);
      row.origin = pinned(row_at(call.q, row.q_token, row.head));
    }
  }

  // Only starts the loads.
  __device__ void fetch(const Request& request) {
#pragma unroll
    for (Row& row : rows_) {
      const auto* source = reinterpret_cast<const RawOctet*>(
          row.origin + request.q_begin * call_.q.stride[0] * (sizeof(RawOctet) / 8));
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        row.q[i] = {};
        if (row.q_token < request.q_len && 8 * octet(i) < call_.head_size) row.q[i] = source[octet(i)];
      }
    }
  }

  // A row has the same head in every request.
  __device__ void load_head_terms() {
#pragma unroll
    for (Row& row : rows_) {
      if (row.q_token < call_.max_q_len) row.terms = HeadTerms(call_, kv_head_, row.head);
    }
  }

  __device__ void store(Queries<Math, kRows>& queries, const Request& request) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      Row& row = rows_[pass];
      float scale = call_.sm_scale * kLog2E * row.terms.k_scale;
      if constexpr (Math::kIsFp8) scale *= fit_to_fp16(row.q, call_.q.dtype);
#pragma unroll
      for (int i = 0; i < kOctets; ++i) Math::store_query(queries.rows[index(pass)], octet(i), row.q[i]);
      if (octet(0) != 0) continue;
      const uint32_t visible = row.q_token < request.q_len ? visible_keys(call_, request, row.q_token) : 0;
      queries.rules[index(pass)] = {scale, row.terms.slope, visible,
                                    request.prefix() + max(__popc(visible), 1) - 1};
      queries.destinations[index(pass)] = {{call_, request.q_begin + row.q_token, row.head},
                                           row.terms.v_scale,
                                           row.terms.sink,
                                           call_.partial_row(0, row.q_token, row.head)};
    }
  }

 private:
  struct Row {
    int q_token, head;
    const char* origin;  // In a request that starts at token 0
    HeadTerms terms;
    RawOctet q[kOctets];
  };

  __device__ static int index(int pass) { return pass * kRowsPerPass + lane_id() / kLanesPerRow; }
  __device__ static int octet(int i) { return i * kLanesPerRow + lane_id() % kLanesPerRow; }

  // Returns the factor on the row's scores.
  __device__ static float fit_to_fp16(uint4 (&q)[kOctets], DType dtype) {
    if (dtype == DType::f16) return 1;
    Fp16Fit<kLanesPerRow> fit;
#pragma unroll
    for (const uint4& pairs : q) fit.show(pairs);
    fit.agree();
#pragma unroll
    for (uint4& pairs : q) pairs = fit.convert(pairs);
    return fit.factor_on_scores();
  }

  const DecodeCall& call_;
  const int kv_head_;
  Row rows_[kPasses];
};

}  // namespace decodeops::attention
