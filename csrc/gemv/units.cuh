// Weights move in units of 16 rows by 128 bytes. These are the ways that a warp reads one from shared memory:
// a lane gets 8 words of row quad_id(), and 8 of the row 8 below.
#pragma once

#include "device/tile.cuh"

namespace decodeops::gemv {

constexpr int kUnitRows = 16;
constexpr int kUnitRowBytes = 128;
constexpr int kUnitBytes = kUnitRows * kUnitRowBytes;
using UnitTile = Swizzled<kUnitRowBytes>;

// A lane takes two 16-byte runs of its rows: neighbours, or half a row apart.
template <bool kNeighbours>
struct WordRuns {
  uint32_t row[2][8];

  __device__ static uint32_t lane_offset() {
    return UnitTile::offset(quad_id(), (kNeighbours ? 2 : 1) * quad_lane());
  }

  __device__ explicit WordRuns(SharedAddress source) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 run = load_shared(
          UnitTile::skip_rows(UnitTile::skip_chunks(source, i % 2 * (kNeighbours ? 1 : 4)), i / 2 * 8));
      uint32_t* words = &row[i / 2][i % 2 * 4];
      words[0] = run.x, words[1] = run.y, words[2] = run.z, words[3] = run.w;
    }
  }
};

// The lanes of a quad take turns at the words of their rows.
struct DealtWords {
  uint32_t row[2][8];

  __device__ static uint32_t lane_offset() { return UnitTile::operand_offset(); }

  __device__ explicit DealtWords(SharedAddress source) {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      uint32_t words[4];
      load_matrices(words, UnitTile::skip_chunks(source, i));
      row[0][i] = words[0], row[1][i] = words[1], row[0][i + 1] = words[2], row[1][i + 1] = words[3];
    }
  }
};

// The lanes of a quad take turns at the octets of their rows, so x can stay in its own order.
struct DealtOctets {
  uint32_t row[2][8];  // Round r has words 2r and 2r + 1

  __device__ static uint32_t lane_offset() {
    return UnitTile::offset(quad_id(), quad_lane() / 2) + quad_lane() % 2 * 8;
  }

  __device__ explicit DealtOctets(SharedAddress source) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto octet =
          load_shared<uint2>(UnitTile::skip_rows(UnitTile::skip_chunks(source, i % 4 * 2), i / 4 * 8));
      row[i / 4][i % 4 * 2] = octet.x, row[i / 4][i % 4 * 2 + 1] = octet.y;
    }
  }
};

}  // namespace decodeops::gemv
