// A tile in shared memory: one head's rows of q, k or v for 64 tokens, in slabs of 64 columns.
#pragma once

#include "device/warpgroup.cuh"
#include "sparse/group.cuh"

namespace decodeops::sparse {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kWarpRows = 16;
static_assert(kWarps * kWarpRows == kGroupQueries && kGroupQueries == kBlockKeys);

template <int kHeadSize>
struct Tile {
  static constexpr int kSlabBytes = kBlockKeys * 128;
  static constexpr int kBytes = kHeadSize / 64 * kSlabBytes;
  static constexpr int kChunks = kHeadSize / 8;  // Of 16 bytes, in a row
  static constexpr int kPassRows = kThreads / kChunks, kPasses = kBlockKeys / kPassRows;

  // Where this lane's chunk of each token's row lies in global memory.
  struct Source {
    const char* origin;
    int64_t token_bytes;

    __device__ Source(const Rows<3>& rows, int request, int first_token, int head)
        : origin(pinned(row_at(rows, request, first_token, head) + 16 * chunk())),
          token_bytes(2 * rows.stride[1]) {}
  };

  // Starts to fill consecutive tiles, one from each source. Missing tokens and columns become zeros.
  template <int kTiles, class TokenInRow>
  __device__ static void gather(SharedAddress tiles, const Source (&sources)[kTiles], TokenInRow token_in_row,
                                int head_size) {
    const int first_row = threadIdx.x / kChunks;
    const SharedAddress first = tiles + chunk() / 8 * kSlabBytes + Slab::offset(first_row, chunk() % 8);
    int tokens[kPasses];  // All read first, since no load from shared memory may pass a copy
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) tokens[pass] = token_in_row(first_row + pass * kPassRows);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const bool is_live = tokens[pass] >= 0 && 8 * chunk() < head_size;
      const unsigned token = max(tokens[pass], 0);
#pragma unroll
      for (int i = 0; i < kTiles; ++i) {
        copy_async<16>(Slab::skip_rows(first, pass * kPassRows) + i * kBytes,
                       sources[i].origin + token * sources[i].token_bytes, is_live);
      }
    }
  }

  // A warp's rows as the A operand of a product.
  __device__ static void load_operand(uint32_t (&a)[kHeadSize / 16][4], SharedAddress tile, int warp) {
    const SharedAddress first = tile + warp * kWarpRows * 128 + Slab::operand_offset();
#pragma unroll
    for (int step = 0; step < kHeadSize / 16; ++step) {
      const SharedAddress slab = first + step / kStepsPerSlab * kSlabBytes;
      load_matrices(a[step], Slab::skip_chunks(slab, step % kStepsPerSlab * 2));
    }
  }

 private:
  __device__ static int chunk() { return threadIdx.x % kChunks; }
};

}  // namespace decodeops::sparse
