// How the few-rows mainloop shares out a product, and lays out shared memory for it.
#pragma once

#include "gemv/few_rows/slab.cuh"
#include "gemv/first_lines.cuh"
#include "gemv/launchers.cuh"

namespace decodeops::gemv {

constexpr int kMostFewRowsWarps = 32;

// Decoding 4 bits keeps more warps busy, which then have enough in flight with shorter rings.
constexpr int ring_stages(int weight_bits) { return weight_bits == 4 ? 2 : 3; }
constexpr int kPartColumnBytes = (kWarpRows + 4) * sizeof(float);  // Padded against bank conflicts

// The grid is [tile of weight rows, matrix or pair]. A block that adds up a token's choices of expert has a
// group of streaming warps for each, and the grid a row for each token. Any other block is one group.
//
// A group has a team for every 16 rows, whose members take turns at the slabs along K. The epilogue warps
// come last.
struct FewRowsCall : Call {
  int tile_rows = 0, columns = 0;
  int has_head_start = false;  // The kernel before lets this one start early
  int ring_bytes = 0, prefetched_slabs = 0;

  int streaming_warps = 0, groups = 1;
  Divisor teams = {};
  int member_bits = 0, members = 1;
  int turn_bytes = 0;  // From one of a warp's slabs to the next

  int row_bytes = 0, row_slabs = 0;  // Of the weights
  // A lane copies 16 bytes of four rows of a slab. The last three lie so many bytes after the first, and the
  // third so many of the tile's gates or rows.
  int64_t row_offsets[3] = {};
  int third_row = 0;

  Divisor x_columns = {};  // A group's warps take turns at the columns of x
  int x_sharers = 0;       // The warps that share one
  int x_bytes = 0, x_live_bytes = 0, x_pitch = 0;
  Strided<char, 2> x_in_bytes = {};

  // An epilogue thread takes four rows of one group, for every so many rows of x.
  int group_bits = 0, out_row_step = 0;
  Divisor tile_quads = {};

  // Shared memory starts with each warp's ring, whose place its sums take at the end. Each group then has a
  // GroupShared, x with the norm's weight as one more column, and a window of scales.
  int first_group_offset = 0, group_bytes = 0, scales_offset = 0;

  FirstLines first_lines = {};
};

struct alignas(128) GroupShared {
  float squares[kMostFewRowsWarps];
};

// Completes the call. A problem that does not fit gets no threads.
LaunchShape lay_out(FewRowsCall& call, const FormatFacts& format, const Route& route,
                    const DeviceFacts& device);

}  // namespace decodeops::gemv
