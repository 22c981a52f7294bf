// The epilogue of the many-rows mainloop. It works on the accumulators where they are, and only the rounded
// outputs pass through shared memory, to leave as whole lines.
#pragma once

#include "gemv/many_rows/fix_up.cuh"

namespace decodeops::gemv {

class TileOutputs : protected FixUp {
  static constexpr int kStagedChunks = kWarpgroupRows / kChunkWidth, kStagedRowsBytes = 16 * 128;

 public:
  using FixUp::FixUp;

 protected:
  // It waits where the outputs will be staged.
  __device__ void request_residual(const Tile& tile, Chunks chunks) const {
    const uint32_t thread = consumer_thread();
    const Vectors vectors = own_vectors(tile, chunks, thread);
#pragma unroll 1
    for (int i = 0; i < kStagedChunks && vectors.columns[i] < vectors.end; ++i) {
      copy_async<16>(staged() + Slab::offset(thread / 8, thread % 8) + i * kStagedRowsBytes,
                     static_cast<const uint16_t*>(call_.epilogue.residual.data) +
                         residual_index(tile, vectors.columns[i]) + vectors.output);
    }
    commit_copies();
  }

  // The consumer's chunks lie at the start of `sums`. Each round stages 64 outputs of 64 columns.
  template <OutputKind kKind, int kN8>
  __device__ void finish(float (&sums)[kN8][4], const Tile& tile, Chunks chunks) {
    constexpr bool kIsUsual = kKind != OutputKind::any;
    constexpr int kRounds = kN8 / 2 / kStagedChunks, kUnrolled = kIsUsual ? kStagedChunks : 1;
    constexpr int kAtOnce = kIsUsual && kRounds > 1
                                ? 2
                                : 1;  // A chunk's instructions are one chain, which leaves room for another
    const bool is_staged = kIsUsual || call_.has(kVectorOutputs);
    const uint32_t thread = consumer_thread(), warp = thread / kWarpSize,
                   sides = is_gated<kKind>(call_) ? 1 : 2;
    const SharedAddress first_side = staged() + (is_swapped_ ? Slab::offset(warp * kWarpRows + thread % 16, 0)
                                                             : Slab::offset(thread % 16, warp * sides));
    const TileFacts& facts = shared_.facts[facts_.stage()];
    facts_.wait_until_full();
    const int upper = group_ * kWarpgroupRows + warp * kWarpRows + thread % kWarpSize / 4;
    Factors factors = {};
    for (int half = 0; half < 2; ++half) {
      if (is_swapped_)
        factors.x_scales[half][0] = factors.x_scales[half][1] = facts.x_scales[upper + 8 * half];
      if (!is_swapped_) factors.affines[half][0] = factors.affines[half][1] = facts.affines[upper + 8 * half];
    }
    // So few are not worth staging.
    if (kIsUsual && !is_swapped_ && tile.columns <= 8 && !call_.has(kResidual)) {
      load_pair(factors.x_scales[0], facts.x_scales + thread % 4 * 2);
      float values[2][4];
      find_values<kKind>(values, sums, factors);
      if (chunks.first == 0) write_each<kKind>(values, tile, facts, 0);
      return facts_.release_by_lanes();
    }
#pragma unroll kUnrolled
    for (int round = 0; round < kRounds; ++round, chunks.first = chunks[kStagedChunks]) {
      if (chunks.first >= width_of(tile)) break;
      if (call_.has(kResidual) && round > 0) request_residual(tile, chunks);
      if (call_.has(kResidual)) wait_for_copies<0>();
      sync_consumer();
#pragma unroll kUnrolled
      for (int first = 0; first < kStagedChunks; first += kAtOnce) {
        if (chunks[first] >= width_of(tile)) break;
        float values[kAtOnce][2][4];
        SharedAddress places[kAtOnce];
#pragma unroll
        for (int i = first; i < first + kAtOnce; ++i) {
          // A chunk beyond the tile is staged too, but never stored.
          load_factors(factors, facts, chunks[chunks[i] < width_of(tile) ? i : first] + thread % 4 * 2);
          find_values<kKind>(values[i - first], sums + (kIsUsual ? 2 * (round * kStagedChunks + i) : 0),
                             factors);
          places[i - first] =
              is_swapped_ ? Slab::skip_chunks(first_side, i * sides) : first_side + i * kStagedRowsBytes;
        }
        is_staged ? stage(values, places, sides) : write_each<kKind>(values[0], tile, facts, chunks[first]);
        // A loop that is not unrolled cannot index registers.
#pragma unroll
        for (int j = 0; j < 4 * (kN8 - 2) && !kIsUsual; ++j) sums[j / 4][j % 4] = sums[j / 4 + 2][j % 4];
      }
      store_staged(own_vectors(tile, chunks, thread), facts, thread);
    }
    facts_.release_by_lanes();
  }

 private:
  // Of a thread's eight sums in a chunk. They are for two sides, the first and the last eight of 16 weight
  // rows, which if there is a gate are gates and ups. Each side has two pairs of neighbouring accumulators.
  struct Factors {
    Affine affines[2][2];  // By side, and place in the pair
    float x_scales[2][2];  // By pair, and place in it
  };

  // A thread moves the same eight neighbouring outputs of up to four columns: those before the end.
  struct Vectors {
    Chunks columns;
    int end, output;
  };

  template <class T>
  __device__ static void load_pair(T (&pair)[2], const T* aligned) {
    memcpy(pair, __builtin_assume_aligned(aligned, sizeof(pair)), sizeof(pair));
  }

  // Those that change from chunk to chunk.
  __device__ void load_factors(Factors& factors, const TileFacts& facts, int first) const {
    for (int j = 0; j < 2; ++j) {
      if (is_swapped_) load_pair(factors.affines[j], facts.affines + first + 8 * j);
      if (!is_swapped_) load_pair(factors.x_scales[j], facts.x_scales + first + 8 * j);
    }
  }

  __device__ DType rounded_dtype() const { return call_.has(kFp16Out) ? DType::f16 : DType::bf16; }

  __device__ SharedAddress staged() const {
    return first_stage_ + call_.consumers_offset + consumer_ * kStagedBytes;
  }

  __device__ Vectors own_vectors(const Tile& tile, Chunks chunks, int thread) const {
    const int place = thread % 8 * 8 << call_.gate_shift, first = group_ * kWarpgroupRows;
    const int row = is_swapped_ ? chunks[place / kChunkWidth] + place % kChunkWidth : first + place;
    const bool is_live = call_.has(kVectorOutputs) && place < kWarpgroupRows && row < tile.rows;
    const Chunks columns = {(is_swapped_ ? first : chunks.first) + thread / 8,
                            is_swapped_ ? kChunkWidth : chunks.step};
    return {columns, is_live ? tile.columns : 0, row >> call_.gate_shift};
  }

  __device__ int64_t residual_index(const Tile& tile, int column) const {
    return out_row(tile.first_column + column) * call_.epilogue.residual_row_stride +
           (tile.first_row >> call_.gate_shift);
  }

  // By side. A gate leaves only the first.
  template <OutputKind kKind>
  __device__ void find_values(float (&values)[2][4], const float (*sums)[4], const Factors& factors) const {
    float rows[8];  // The two sides alternate
#pragma unroll
    for (int i = 0; i < 8; ++i)
      rows[i] = is_swapped_ ? sums[i % 2][i / 2] : sums[i / 4][i % 2 * 2 + i / 2 % 2];
    if (kKind == OutputKind::any && !is_swapped_ && call_.terms_log2) {
#pragma unroll
      for (const int i : {0, 1, 4, 5}) rows[i] = sum_lanes<1, 2>(rows[i] + rows[i + 2]);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
      rows[i] = factors.affines[i % 2][i / 2 % 2](rows[i] * factors.x_scales[i / 4][i / 2 % 2]);
    activate_rows<kKind>(call_, rows);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      values[0][i] = is_gated<kKind>(call_) ? rows[i] : rows[2 * i], values[1][i] = rows[2 * i + 1];
  }

  template <int kCount>
  __device__ void stage(float (&values)[kCount][2][4], const SharedAddress (&places)[kCount],
                        int sides) const {
    const DType dtype = rounded_dtype();
    const auto for_each_side = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < 2 * kCount; ++i) {
        if (i % 2 < sides) visit(values[i / 2][i % 2], Slab::skip_chunks(places[i / 2], i % 2));
      }
    };
    if (call_.has(kResidual)) {
      for_each_side([&](float (&four)[4], SharedAddress place) {
        uint32_t pairs[2];
        load_two_matrices(pairs, place, !is_swapped_);
        for (int i = 0; i < 4; ++i) {
          const float2 addend = unpack(pairs[i / 2], dtype);
          four[i] = __fadd_rn(four[i], i % 2 ? addend.y : addend.x);
        }
      });
    }
    for_each_side([&](const float (&four)[4], SharedAddress place) {
      store_two_matrices(place, {pack(four[0], four[1], dtype), pack(four[2], four[3], dtype)}, !is_swapped_);
    });
  }

  // All loads come before the first store, so that their latencies overlap.
  __device__ void store_staged(const Vectors& vectors, const TileFacts& facts, uint32_t thread) const {
    char* to[kStagedChunks];
    uint4 words[kStagedChunks];
#pragma unroll
    for (int i = 0; i < kStagedChunks; ++i)
      to[i] = pinned(facts.outputs[vectors.columns[i] < vectors.end ? vectors.columns[i] : 0] +
                     2 * vectors.output);
    sync_consumer();
#pragma unroll
    for (int i = 0; i < kStagedChunks; ++i)
      words[i] = load_shared(staged() + Slab::offset(thread / 8, thread % 8) + i * kStagedRowsBytes);
#pragma unroll
    for (int i = 0; i < kStagedChunks; ++i) {
      pinned(words[i].x);  // Or the load would sink into the branch
      if (vectors.columns[i] < vectors.end) at<uint4>(to[i]) = words[i];
    }
  }

  // For outputs in fp32 or in rows that are not whole vectors, and for the usual ones of up to 8 columns
  // without a residual. Such tiles are never swapped.
  template <OutputKind kKind>
  __device__ void write_each(const float (&values)[2][4], const Tile& tile, const TileFacts& facts,
                             int first_column) const {
    constexpr bool kIsUsual = kKind != OutputKind::any;
    const uint32_t thread = consumer_thread(), shift = is_gated<kKind>(call_);
    const int upper =
        ((group_ * kWarpgroupRows + thread / kWarpSize * kWarpRows) >> shift) + thread % kWarpSize / 4;
    const Floats residual = {call_.epilogue.residual.data, 1, call_.epilogue.out.dtype};
#pragma unroll
    for (int i = 0; i < (kIsUsual ? 2 : 4) && !is_swapped_; ++i) {
      const int column = first_column + i / 2 * 8 + thread % 4 * 2 + i % 2;
      if (column >= tile.columns || (!kIsUsual && column & ((1 << call_.terms_log2) - 1))) continue;
      char* outputs = pinned(facts.outputs[column]);
      const int64_t first = !kIsUsual && call_.has(kResidual) ? residual_index(tile, column) : 0;
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int output = upper + 8 * side;
        if (side & shift || output >= tile.rows >> shift) continue;
        if constexpr (kIsUsual) {
          at<uint16_t>(outputs + 2 * output) = pack(values[side][i], 0, rounded_dtype());
        } else {
          store_float(outputs, output, residual.dtype,
                      __fadd_rn(values[side][i], load_float(residual, first + output, -0.0f)));
        }
      }
    }
  }
};

}  // namespace decodeops::gemv
