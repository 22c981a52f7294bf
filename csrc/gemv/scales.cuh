// How scales that change along K reach shared memory, and where a thread finds its own.
//
// A k-tile needs a few bytes from each row, at any alignment, which TMA cannot fetch. Fetched into registers
// they would stall a warp, since loads return in order. So a window of several k-tiles comes by cp.async, and
// a warp then makes an object for its 16 rows of that window.
#pragma once

#include "device/e8m0.cuh"
#include "gemv/call.cuh"

namespace decodeops::gemv {

enum class ScaleKind : uint8_t { none, groups, blocks };

struct Window {
  SharedAddress base;
  const WorkItem& item;
  int first_k_tile, end_k_tile;
};

struct NoScales {
  static constexpr ScaleKind kKind = ScaleKind::none;

  __device__ NoScales(const Call&, const Window&, int) {}
};

// A scale, and perhaps a zero point, for each group of each weight row. A row's entries are copied in the
// aligned pieces of 16 bytes that cover them, and keep their offset within the first. Those past its end are
// 0.
class GroupWindow {
 public:
  // Of the tile's rows from `first_row` up to `end_row`, by whole warps.
  __device__ static void request(const Call& call, const Window& window, int first_row, int end_row,
                                 uint32_t thread, int threads, bool may_have_zeros = true) {
    end_row = min(end_row, window.item.rows);
    request(call, window, call.scales, first_row, end_row, thread, threads);
    if (may_have_zeros && call.has(kZeros))
      request(call, window, call.zeros, first_row, end_row, thread, threads);
  }

  __device__ static const char* first_entry(const Call& call, const Window& window, const SideArray& array,
                                            int row) {
    return array.data + (window.item.matrix * array.matrix_stride + skipped_bytes(call, window, array)) +
           call.matrix_row(window.item.first_row + row) * array.row_stride;
  }

  // Where the row's group 0 would be.
  __device__ static SharedAddress origin(const Call& call, const Window& window, const SideArray& array,
                                         int row) {
    const uint32_t skipped = skipped_bytes(call, window, array);
    const uint32_t start = uint32_t(reinterpret_cast<uintptr_t>(array.data)) +
                           window.item.matrix * uint32_t(array.matrix_stride) + skipped;
    const uint32_t offset =
        (start + call.matrix_row(window.item.first_row + row) * uint32_t(array.row_stride)) % 16;
    return window.base + array.offset - skipped + row * array.pitch + offset;
  }

 private:
  __device__ static uint32_t skipped_bytes(const Call& call, const Window& window, const SideArray& array) {
    return call.group.divide(window.first_k_tile * kTileInputs) << array.entry_shift;
  }

  __device__ static void request(const Call& call, const Window& window, const SideArray& array,
                                 int first_row, int end_row, uint32_t thread, int threads) {
    const int own_row = first_row + (thread >> array.piece_bits), row_step = threads >> array.piece_bits;
    if (own_row >= end_row) return;
    const int left = array.row_bytes - skipped_bytes(call, window, array),
              piece_step = 16 << array.piece_bits;
    const int64_t step = (row_step >> call.stack_shift) * array.row_stride;
    const char* first = first_entry(call, window, array, own_row);
    const auto for_each_piece = [&](auto copy) {
#pragma unroll 1
      for (int piece = 16 * thread & (piece_step - 1); piece < array.window_row_bytes; piece += piece_step) {
        const char* from = first;
        SharedAddress to = window.base + array.offset + own_row * array.pitch + piece;
#pragma unroll 1
        for (int row = own_row; row < end_row; row += row_step, from += step, to += row_step * array.pitch) {
          const int byte = piece - reinterpret_cast<uintptr_t>(from) % 16;
          copy(to, from + byte, max(0, min(16, left - byte)));
        }
      }
    };
    if (__builtin_expect(window.item.first_row + end_row <= array.safe_rows, true))
      return for_each_piece(copy_some_async);
    // A partial copy still touches all 16 bytes of its piece.
    for_each_piece([&](SharedAddress to, const char* from, int live_bytes) {
      if (live_bytes == 0 || from + 16 <= array.end) return copy_some_async(to, from, live_bytes);
#pragma unroll 1
      for (int i = 0; i < 16; ++i) store_shared<char>(to + i, i < live_bytes ? from[i] : 0);
    });
  }
};

// Each lane of a quad starts kLaneBytes after the one before. In promote() a quad shares scales, so use 0.
template <int kLaneBytes>
struct GroupScales {
  static constexpr ScaleKind kKind = ScaleKind::groups;

  SharedAddress scales[2], zeros[2] = {};  // Where group 0 of a thread's two rows would be

  __device__ GroupScales(const Call& call, const Window& window, int first_row) {
    const uint32_t lane = thread_afresh() % kWarpSize;
    const auto origin = [&](const SideArray& array, int half) {
      return GroupWindow::origin(call, window, array, first_row + call.row_of_quad(lane / 4, half));
    };
    for (int half = 0; half < 2; ++half) scales[half] = origin(call.scales, half) + lane % 4 * kLaneBytes;
    for (int half = 0; half < 2 && kLaneBytes == 0 && call.has(kZeros); ++half)
      zeros[half] = origin(call.zeros, half);
  }
};

// Adds the accumulators of a span of inputs to the totals, under the scales of a thread's two weight rows.
template <class Accumulator, int kMaxN8, int kN8>
__device__ inline void add_span(float (&sums)[kMaxN8][4], const Accumulator (&span)[kN8][4],
                                float upper_scale = 1, float lower_scale = 1) {
#pragma unroll
  for (int i = 0; i < 4 * kN8; ++i) {
    sums[i / 4][i % 4] = fmaf(static_cast<float>(span[i / 4][i % 4]), i % 4 < 2 ? upper_scale : lower_scale,
                              sums[i / 4][i % 4]);
  }
}

// A line for each k-tile. If x's scales change along K, it has one for each column. Then it has two for each
// warp: those of the blocks that hold its upper and its lower rows.
class BlockScales {
 public:
  static constexpr ScaleKind kKind = ScaleKind::blocks;

  // An entry of one line.
  __device__ static void request_column(const Call& call, const Window& window, int k_tile, int column,
                                        int x_row) {
    copy_async<4>(line(call, window, k_tile) + 4 * column,
                  &element_at(call.x_scales, window.item.x_matrix, x_row, k_tile));
  }

  // request_column() for every `step`th column, where the columns are the rows of x in their order.
  __device__ static void request_columns(const Call& call, const Window& window, int k_tile, int first,
                                         int step) {
    const float* from =
        &element_at(call.x_scales, window.item.x_matrix, window.item.first_column + first, k_tile);
    const SharedAddress start = line(call, window, k_tile);
#pragma unroll 4
    for (int column = first; column < window.item.columns;
         column += step, from += step * call.x_scales.stride[1])
      copy_async<4>(start + 4 * column, from);
  }

  // Likewise one entry.
  __device__ static void request_block(const Call& call, const Window& window, int k_tile, int first_row,
                                       int half) {
    const SharedAddress to = line(call, window, k_tile) + 4 * (call.line_columns + first_row / 8 + half);
    const int row = first_row + call.row_of_quad(0, half);
    const auto& [entries, entry_bytes] = call.block_scales;
    if (!entries.data || row >= window.item.rows) return store_shared(to, 1.0f);
    const uint8_t* from = &element_at(entries, window.item.matrix,
                                      call.matrix_row(window.item.first_row + row) / kScaleBlock, k_tile);
    if (entry_bytes == 4) return copy_async<4>(to, from);
    if (entry_bytes == 2) return store_shared(to, uint32_t{at<uint16_t>(from)} << 16);
    store_shared(to, from_e8m0(*from));
  }

  __device__ BlockScales(const Call& call, const Window& window, int first_row)
      : blocks_(line(call, window, 0) + 4 * (call.line_columns + first_row / 8)),
        columns_(line(call, window, 0) + thread_afresh() % 4 * 8) {}

  __device__ float2 of_rows(const Call& call, int k_tile) const {
    return call.has(kBlockScales) ? load_shared<float2>(blocks_ + k_tile * call.line_bytes) : float2{1, 1};
  }

  template <class Accumulator, int kMaxN8, int kN8>
  __device__ void add_scaled(const Call& call, float (&sums)[kMaxN8][4], const Accumulator (&span)[kN8][4],
                             float2 of_rows, int k_tile) const {
    if (!call.has(kXGroupScales)) return add_span(sums, span, of_rows.x, of_rows.y);
    const auto add = [&](float upper, float lower) {
#pragma unroll
      for (int j = 0; j < kN8; ++j) {
        const auto of_x = load_shared<float2>(columns_ + k_tile * call.line_bytes + 32 * j);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          sums[j][i] = fmaf(static_cast<float>(span[j][i]),
                            (i < 2 ? upper : lower) * (i % 2 ? of_x.y : of_x.x), sums[j][i]);
      }
    };
    // Wide tiles start at a multiple of 16 rows, so unless stacked a warp's rows lie in one block.
    kN8 <= 4 || call.stack_shift ? add(of_rows.x, of_rows.y) : add(of_rows.x, of_rows.x);
  }

 protected:
  __device__ BlockScales(SharedAddress blocks, SharedAddress columns) : blocks_(blocks), columns_(columns) {}

  __device__ static SharedAddress line(const Call& call, const Window& window, int k_tile) {
    return window.base + (k_tile - window.first_k_tile) * call.line_bytes;
  }

  const SharedAddress blocks_, columns_;
};

// The same where the MMA's rows are those of x.
class SwappedBlockScales : BlockScales {
 public:
  using BlockScales::kKind;

  __device__ SwappedBlockScales(const Call& call, const Window& window, int first_column)
      : BlockScales(line(call, window, 0) + 4 * call.line_columns,
                    line(call, window, 0) + 4 * (first_column + thread_afresh() % kWarpSize / 4)) {}

  // Those of a thread's two rows of x, and of the tile's first blocks.
  __device__ float4 of_rows(const Call& call, int k_tile) const {
    const SharedAddress upper = columns_ + k_tile * call.line_bytes;
    float4 scales = {1, 1, 1, 1};
    if (call.has(kXGroupScales))
      scales.x = load_shared<float>(upper), scales.y = load_shared<float>(upper + 32);
    if (call.has(kBlockScales))
      scales.z = of_blocks(call, k_tile, 0).x, scales.w = of_blocks(call, k_tile, 0).y;
    return scales;
  }

  template <int kMaxN8, int kN8>
  __device__ void add_scaled(const Call& call, float (&sums)[kMaxN8][4], const float (&span)[kN8][4],
                             float4 of_rows, int k_tile) const {
    // If the tile's rows divide a block's, all of its upper rows lie in one, and so do its lower ones.
    constexpr bool kHasOneBlock = kScaleBlock % (8 * kN8) == 0;
    if (!kHasOneBlock && !call.has(kBlockScales)) return add_span(sums, span);
#pragma unroll
    for (int j = 0; j < kN8; j += 2) {
      const float2 blocks =
          kHasOneBlock || j == 0 ? float2{of_rows.z, of_rows.w} : of_blocks(call, k_tile, j);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& sum = sums[j + i / 4][i % 4];
        sum = fmaf(span[j + i / 4][i % 4],
                   (i < 4 ? blocks.x : blocks.y) * (i % 4 < 2 ? of_rows.x : of_rows.y), sum);
      }
    }
  }

 private:
  __device__ float2 of_blocks(const Call& call, int k_tile, int n8) const {
    return load_shared<float2>(blocks_ + k_tile * call.line_bytes + 4 * n8);
  }
};

}  // namespace decodeops::gemv
