// Brings a segment's query rows to shared memory, as the B operand of the scores.
#pragma once

#include "attention/latent/ring.cuh"

namespace decodeops::attention::latent {

// Rows run through the heads first, then through the request's tokens. Missing rows are
// zeros. A thread has one chunk of every slab of its rows.
template <class Shared>
class QueryRows {
  static constexpr int kRows = Shared::kRows;
  static constexpr int kLanesPerRow = Slab::kChunks;
  static constexpr int kRowsPerPass = kGroupThreads / kLanesPerRow;
  static constexpr int kSlabBytes = kRows * kSlabRowBytes;

 public:
  __device__ QueryRows(const DecodeCall& call, Shared& ring, int first_row)
      : call_(call), ring_(ring), first_row_(first_row) {}

  // By the loaders. Only starts the copies.
  __device__ void copy(const Request& request) const {
#pragma unroll 1
    for (int pass = 0; pass < kRows / kRowsPerPass; ++pass) {
      const int row = row_of(pass);
      const QueryRow query(call_, 0, first_row_ + row);
      const bool exists = query.q_token < request.q_len;
      const char* latent = row_at(call_.q, request.q_begin + query.q_token, query.head) + 16 * chunk();
      const char* rope = row_at(call_.q_rope, request.q_begin + query.q_token, query.head) + 16 * chunk();
#pragma unroll
      for (int slab = 0; slab < Shared::kQuerySlabs; ++slab) {
        copy_async<16>(
            address(row, chunk()) + slab * kSlabBytes,
            slab < Shared::kQuerySlabs - 1 ? latent + slab * kSlabRowBytes : rope,
            exists && (!Shared::kFp8Scores || slab < Shared::kQuerySlabs - 1 || 16 * chunk() < kRopeSize));
      }
    }
  }

  // By the scorers, once the copies have landed. `scale` takes a score to a base-2 logit.
  __device__ void prepare(const Segment& segment, float scale) const {
#pragma unroll 1
    for (int pass = 0; pass < kRows / kRowsPerPass; ++pass) {
      const int row = row_of(pass);
      float row_scale = scale;
      if constexpr (Shared::Latents::kIsFp8 && !Shared::kFp8Scores) row_scale *= suit_fp8(row);
      const int q_token = call_.group.divide(first_row_ + row);
      if (chunk() == 0) {
        ring_.rules[row].scale = row_scale, ring_.rules[row].slope = 0;
        place_row<4>(ring_.rules[row], call_, segment.request, q_token, segment.end_key());
      }
    }
    fence_async_proxy();
  }

 private:
  // Pinned, or their addresses would sit in registers from one segment to the next.
  __device__ static int row_of(int pass) {
    return pass * kRowsPerPass + pinned(threadIdx.x % kGroupThreads) / kLanesPerRow;
  }
  __device__ static int chunk() { return threadIdx.x % kLanesPerRow; }

  __device__ SharedAddress address(int row, int chunk) const {
    return shared_address(ring_.queries) + Slab::offset(row, chunk);
  }

  // Makes a row fp16, with its pairs in the order of Products::store_query. Returns the factor on its scores.
  __device__ float suit_fp8(int row) const {
    const bool is_bf16 = call_.q.dtype == DType::bf16;
    Fp16Fit<kLanesPerRow> fit;
    if (is_bf16) {
#pragma unroll 3
      for (int slab = 0; slab < Shared::kQuerySlabs; ++slab)
        fit.show(load_shared(address(row, chunk()) + slab * kSlabBytes));
      fit.agree();
    }
#pragma unroll 3
    for (int slab = 0; slab < Shared::kQuerySlabs; ++slab) {
      uint4 pairs = load_shared(address(row, chunk()) + slab * kSlabBytes);
      if (is_bf16) pairs = fit.convert(pairs);
      __syncwarp();
      const int offset = slab * kSlabBytes + chunk() % 2 * 8;
      store_shared<uint2>(address(row, chunk() & ~1) + offset, {pairs.x, pairs.z});
      store_shared<uint2>(address(row, chunk() | 1) + offset, {pairs.y, pairs.w});
    }
    return fit.factor_on_scores();
  }

  const DecodeCall& call_;
  Shared& ring_;
  const int first_row_;
};

}  // namespace decodeops::attention::latent
