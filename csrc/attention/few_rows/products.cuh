// The two matrix products of attention, for one warp and one tile of 16 keys, and the softmax between them.
//
// Both are transposed, scores^T = K q^T and out^T = V^T weights^T. Decoding has few query rows, and this
// puts them on the MMA's side of 8 instead of its side of 16, which halves the MMAs and the registers.
// An n8 tile is 8 query rows. In both results a lane holds rows 2 * quad_lane() and the next:
//   scores[n8][2 * i + j]      is key quad_id() + 8 * i, for the j-th of those rows;
//   out[n8][block][2 * i + j]  is column out_column(block, i).
#pragma once

#include "attention/request.cuh"
#include "device/tile.cuh"

namespace decodeops::attention {

constexpr int kN8Rows = 8;

template <class Cache, int kHeadSize, int kN8s>
struct Products {
  static constexpr bool kIsFp8 = sizeof(Cache) == 1;
  using Operand = std::conditional_t<kIsFp8, half, Cache>;
  using Tile = Swizzled<kHeadSize * sizeof(Cache)>;
  using RawOctet = uint4;

  static constexpr int kQueryPitch = 2 * kHeadSize + 16;  // Padded against bank conflicts
  static constexpr int kBlocks = kHeadSize / 16;

  __device__ static int out_column(int block, int i) {
    return 16 * block + (kIsFp8 ? 2 * quad_id() + i : quad_id() + 8 * i);
  }

  // Where a lane starts to read. `score` and `accumulate` take addresses with these added.
  __device__ static uint32_t key_offset() { return Tile::operand_offset(); }
  __device__ static uint32_t value_offset() { return Tile::transposed_operand_offset(); }
  __device__ static uint32_t query_offset() { return lane_id() % 8 * kQueryPitch + lane_id() / 8 * 16; }

  // With FP8 a lane gets four neighbouring columns of K, so q's pairs go in the order 0 2 4 6 1 3 5 7.
  __device__ static void store_query(char* row, int octet, RawOctet pairs) {
    if constexpr (kIsFp8) {
      at<uint2>(row + octet / 2 * 32 + octet % 2 * 8) = {pairs.x, pairs.z};
      at<uint2>(row + octet / 2 * 32 + octet % 2 * 8 + 16) = {pairs.y, pairs.w};
    } else {
      at<uint4>(row + octet * 16) = pairs;
    }
  }

  // The A operands of an even block of 16 columns, and of the next.
  __device__ static void load_keys(uint32_t (&even)[4], uint32_t (&odd)[4], SharedAddress keys, int block) {
    if constexpr (kIsFp8) {
      uint32_t bytes[4];
      load_matrices(bytes, Tile::skip_chunks(keys, block));
      widen<false>(even, bytes[0], bytes[1]);
      widen<false>(odd, bytes[2], bytes[3]);
    } else {
      load_matrices(even, Tile::skip_chunks(keys, 2 * block));
      load_matrices(odd, Tile::skip_chunks(keys, 2 * block + 2));
    }
  }

  __device__ static void load_values(uint32_t (&even)[4], uint32_t (&odd)[4], SharedAddress values,
                                     int block) {
    if constexpr (kIsFp8) {
      // ldmatrix transposes byte pairs, so a word holds two columns of two keys.
      uint32_t bytes[4];
      load_matrices_transposed(bytes, Tile::skip_chunks(values, block));
      widen<true>(even, bytes[0], bytes[2]);
      widen<true>(odd, bytes[1], bytes[3]);
    } else {
      load_matrices_transposed(even, Tile::skip_chunks(values, 2 * block));
      load_matrices_transposed(odd, Tile::skip_chunks(values, 2 * block + 2));
    }
  }

  __device__ static void score(SharedAddress keys, SharedAddress queries, float (&scores)[kN8s][4]) {
    // Two chains, so that an MMA need not wait for the one before, unless that leaves too few registers.
    constexpr int kSecond = !kIsFp8 || kHeadSize != 384;
    float chains[2][kN8s][4] = {};
#pragma unroll
    for (int block = 0; block < kBlocks; block += 2) {
      uint32_t k[2][4];
      load_keys(k[0], k[1], keys, block);
#pragma unroll
      for (int n8 = 0; n8 < kN8s; ++n8) {
        uint32_t q[4];
        load_matrices(q, queries + n8 * kN8Rows * kQueryPitch + block * 32);
        mma<Operand>(chains[0][n8], k[0], q[0], q[1]);
        mma<Operand>(chains[kSecond][n8], k[1], q[2], q[3]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kN8s; ++i)
      scores[i / 4][i % 4] = chains[0][i / 4][i % 4] + chains[1][i / 4][i % 4];
  }

  __device__ static void accumulate(SharedAddress values, const float (&weights)[kN8s][4],
                                    float (&out)[kN8s][kBlocks][4]) {
    uint32_t w[kN8s][2];
#pragma unroll
    for (int i = 0; i < 4 * kN8s; i += 2)
      w[i / 4][i % 4 / 2] = transpose_matrix(pack<Operand>(weights[i / 4][i % 4], weights[i / 4][i % 4 + 1]));
#pragma unroll
    for (int block = 0; block < kBlocks; block += 2) {
      uint32_t v[2][4];
      load_values(v[0], v[1], values, block);
#pragma unroll
      for (int n8 = 0; n8 < kN8s; ++n8) {
        mma<Operand>(out[n8][block], v[0], w[n8][0], w[n8][1]);
        mma<Operand>(out[n8][block + 1], v[1], w[n8][0], w[n8][1]);
      }
    }
  }

 private:
  // Two words give two registers each, of neighbouring bytes or of every other byte.
  template <bool kTransposed>
  __device__ static void widen(uint32_t (&a)[4], uint32_t first, uint32_t second) {
    a[0] = fp8_to_halves<Cache, 0, 1 + kTransposed>(first);
    a[2 - kTransposed] = fp8_to_halves<Cache, 2 - kTransposed, 3>(first);
    a[1 + kTransposed] = fp8_to_halves<Cache, 0, 1 + kTransposed>(second);
    a[3] = fp8_to_halves<Cache, 2 - kTransposed, 3>(second);
  }
};

// Tensor cores would round fp32 operands, so these use FMAs. They leave results where an MMA would.
template <int kHeadSize>
struct Products<float, kHeadSize, 1> {
  using Operand = float;
  using Tile = Swizzled<kHeadSize * sizeof(float)>;
  struct RawOctet {
    float4 low, high;
  };

  static constexpr bool kIsFp8 = false;
  static constexpr int kQueryPitch = 4 * kHeadSize + 16;
  static constexpr int kBlocks = kHeadSize / 16;

  __device__ static int out_column(int block, int i) {
    return block / 2 * 32 + 4 * quad_id() + block % 2 * 2 + i;
  }

  __device__ static uint32_t key_offset() { return Tile::offset(quad_id(), 0); }
  __device__ static uint32_t value_offset() { return Tile::offset(0, quad_id()); }
  __device__ static uint32_t query_offset() { return 2 * quad_lane() * kQueryPitch; }

  __device__ static void store_query(char* row, int octet, const RawOctet& q) {
    at<RawOctet>(row + octet * 32) = q;
  }

  __device__ static void score(SharedAddress keys, SharedAddress queries, float (&scores)[1][4]) {
    for (float& score : scores[0]) score = 0;
#pragma unroll 2
    for (int chunk = 0; chunk < Tile::kChunks; ++chunk) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float4 k =
            bits_as<float4>(load_shared(Tile::skip_rows(Tile::skip_chunks(keys, chunk), i / 2 * 8)));
        const float4 q = bits_as<float4>(load_shared(queries + i % 2 * kQueryPitch + chunk * 16));
        scores[0][i] += fmaf(k.w, q.w, fmaf(k.z, q.z, fmaf(k.y, q.y, k.x * q.x)));
      }
    }
  }

  __device__ static void accumulate(SharedAddress values, const float (&weights)[1][4],
                                    float (&out)[1][kBlocks][4]) {
#pragma unroll 1
    for (int key = 0; key < kTileKeys; ++key) {
      const int holder = key % 8 * 4 + quad_lane();
      const float w[] = {from_lane(key < 8 ? weights[0][0] : weights[0][2], holder),
                         from_lane(key < 8 ? weights[0][1] : weights[0][3], holder)};
#pragma unroll
      for (int block = 0; block < kBlocks; block += 2) {
        const float4 chunk = bits_as<float4>(load_shared(Tile::skip_rows(values, key) + block * 64));
        const float v[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          float& sum = out[0][block + i / 4][i % 4];
          sum = fmaf(v[i / 2], w[i % 2], sum);
        }
      }
    }
  }
};

// A warp's result for one query row, on its way to the block's sum. Its size spreads rows over the banks.
template <int kHeadSize>
struct alignas(16) WarpResult {
  float values[kHeadSize];
  Softmax softmax;
};

// One warp's attention over the tiles that it has seen of a segment.
template <class Cache, int kHeadSize, int kN8s>
struct WarpState {
  using Math = Products<Cache, kHeadSize, kN8s>;

  Softmax softmax[kN8s][2];  // Each lane sums only its own keys until the end
  float out[kN8s][Math::kBlocks][4] = {};

  // Turns logits into weights in place.
  __device__ void weigh(float (&logits)[kN8s][4]) {
    bool exceeds = false;
#pragma unroll
    for (int i = 0; i < 4 * kN8s; ++i) exceeds |= softmax[i / 4][i % 2].is_passed_by(logits[i / 4][i % 4]);
    if (__any_sync(kAllLanes, exceeds)) {
#pragma unroll
      for (int i = 0; i < 2 * kN8s; ++i) {
        const int n8 = i / 2, j = i % 2;
        const float factor = softmax[n8][j].raise(max_lanes<4>(fmaxf(logits[n8][j], logits[n8][2 + j])));
#pragma unroll
        for (int block = 0; block < Math::kBlocks; ++block) {
          out[n8][block][j] *= factor;
          out[n8][block][2 + j] *= factor;
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kN8s; ++i)
      logits[i / 4][i % 4] = softmax[i / 4][i % 2].weigh(logits[i / 4][i % 4]);
  }

  __device__ void store(WarpResult<kHeadSize>* results, int rows) const {
#pragma unroll
    for (int i = 0; i < 2 * kN8s; ++i) {
      const int n8 = i / 2, j = i % 2, row = n8 * kN8Rows + 2 * quad_lane() + j;
      const float sum = sum_lanes<4>(softmax[n8][j].sum);
      if (row >= rows) continue;
      if (quad_id() == 0) results[row].softmax = {softmax[n8][j].reference, sum};
#pragma unroll
      for (int k = 0; k < 2 * Math::kBlocks; ++k) {
        results[row].values[Math::out_column(k / 2, k % 2)] = out[n8][k / 2][k % 2 * 2 + j];
      }
    }
  }
};

}  // namespace decodeops::attention
