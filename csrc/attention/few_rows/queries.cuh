// A segment's query rows in shared memory, with their rules and the places of their results.
#pragma once

#include "attention/few_rows/products.cuh"
#include "attention/result.cuh"

namespace decodeops::attention {

template <class Math, int kRows>
struct Queries {
  RowRules rules[kRows];
  ResultRow results[kRows];
  int partial_rows[kRows];  // Within a slot
  alignas(16) char rows[kRows][Math::kQueryPitch];
};

// Brings one segment's queries after another to shared memory, by one warp. Missing rows are zeros.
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
      static_cast<QueryRow&>(row) = QueryRow(call, kv_head, first_row + index(pass));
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
  __device__ void load_heads() {
#pragma unroll
    for (Row& row : rows_) {
      if (row.q_token < call_.max_q_len) row.terms = load_head_terms(call_, kv_head_, row.head);
    }
  }

  __device__ void store(Queries<Math, kRows>& queries, const Request& request) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      Row& row = rows_[pass];
      HeadTerms terms = row.terms;
      if constexpr (Math::kIsFp8) terms.scale *= fit_to_fp16(row.q, call_.q.dtype);
#pragma unroll
      for (int i = 0; i < kOctets; ++i) Math::store_query(queries.rows[index(pass)], octet(i), row.q[i]);
      if (octet(0) != 0) continue;
      static_cast<HeadTerms&>(queries.rules[index(pass)]) = terms;
      place_row<8>(queries.rules[index(pass)], call_, request, row.q_token, request.length);
      queries.results[index(pass)] = {call_, request.q_begin + row.q_token, row.head};
      queries.partial_rows[index(pass)] = call_.partial_row(row.q_token, row.head);
    }
  }

 private:
  struct Row : QueryRow {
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
