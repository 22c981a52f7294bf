// Brings scales and zero points to shared memory, many units' worth at a time.
//
// A unit needs only a few bytes from each of 16 rows. Fetched unit by unit they would double the requests
// to L2, and fetched into registers they would stall the warp, since loads return in order.
#pragma once

#include "device/memory.cuh"
#include "gemv/kernels.h"

namespace decodeops::gemv {

// An array with an entry for each group of each weight row.
struct SideArray {
  const char* data = nullptr;
  int64_t batch_stride = 0, row_stride = 0;  // In bytes
  int entry_bytes = 0;
  int row_bytes = 0;
  Divisor pieces;  // Of 16 bytes, in a row of a window
  int pitch = 0;
  // A partial copy still touches all 16 bytes of its piece, which must not run past the tensor's end.
  const char* end = nullptr;
  int safe_rows = 0;  // So many rows of each batch cannot

  __host__ __device__ const char* row_at(int batch, int row) const {
    return data + batch * batch_stride + row * row_stride;
  }

  // The first bytes of an aligned piece, and zeros for the rest.
  __device__ void copy_piece(SharedAddress to, const char* from, int live_bytes) const {
    if (live_bytes == 0 || from + 16 <= end) return copy_some_async(to, from, live_bytes);
#pragma unroll 1
    for (int i = 0; i < 16; ++i) store_shared<char>(to + i, i < live_bytes ? from[i] : 0);
  }
};

// The strides count entries.
inline SideArray side_array(const void* data, const int64_t (&strides)[2], int entry_bytes, int groups) {
  SideArray array;
  array.data = static_cast<const char*>(data);
  array.batch_stride = strides[0] * entry_bytes;
  array.row_stride = strides[1] * entry_bytes;
  array.entry_bytes = entry_bytes;
  array.row_bytes = groups * entry_bytes;
  return array;
}

struct SideArrays {
  SideArray scales, zeros;
  Divisor group;
  DType dtype = DType::f32;         // Of INT4's scales
  DType weight_type = DType::e4m3;  // Of 8-bit weights

  void find_ends(int batches, int rows) {
    for (SideArray* array : {&scales, &zeros}) {
      if (!array->data) continue;
      array->end = array->row_at(batches - 1, rows - 1) + array->row_bytes;
      const bool ends_on_piece = reinterpret_cast<uintptr_t>(array->end) % 16 == 0;
      array->safe_rows = ends_on_piece ? rows : array->row_stride > 0 ? rows - 16 : 0;
    }
  }

  // Makes room for any `inputs` neighbouring inputs, at any alignment. An odd pitch spreads rows over the
  // banks.
  void size_windows(int inputs) {
    for (SideArray* array : {&scales, &zeros}) {
      // A window starts at a multiple of 256 inputs, which may be within a group.
      const int entries = ceil_div(inputs, group.value) + (256 % group.value != 0);
      array->pieces = Divisor(ceil_div(entries * array->entry_bytes + 15, 16) | 1);
      array->pitch = array->data ? 16 * array->pieces.value : 0;
    }
  }

  __host__ __device__ int window_bytes(int rows) const { return rows * (scales.pitch + zeros.pitch); }
};

// Windows are sized by the group, so a short row's only one counts as a whole span.
inline SideArrays side_arrays(const Problem& problem, const Weights& weights) {
  SideArrays sides;
  if (const auto& [format, dtype, scales, zeros, group_size] = weights; scales.data) {
    const int groups = ceil_div(problem.k, group_size);
    sides = {side_array(scales.data, scales.stride, bytes_of(scales.dtype), groups),
             side_array(zeros.data, zeros.stride, 1, groups),
             Divisor(groups == 1 ? round_up(problem.k, 128) : group_size), scales.dtype};
    sides.find_ends(problem.batches,
                    format == WeightFormat::bytes ? ceil_div(problem.n, kScaleBlock) : problem.n);
  }
  sides.weight_type = weights.dtype;
  return sides;
}

// The entries of some rows from `first_input` on. Rows may have any alignment, so each is copied in the
// aligned pieces that cover it, and keeps its offset within the first. Entries past a row's end are zeros.
struct ScaleWindow {
  SharedAddress base;
  int capacity;  // In rows
  int batch, first_row, first_input;

  __device__ void request(const SideArrays& sides, int rows, int thread, int threads) const {
    request(sides.scales, base, sides.group.divide(first_input), rows, thread, threads);
    request(sides.zeros, zeros_base(sides), sides.group.divide(first_input), rows, thread, threads);
  }

  // Where group 0 of a row would be. Sixteen rows further on, the offset within a piece is the same.
  __device__ SharedAddress scales_of(const SideArrays& sides, int row) const {
    return origin(sides, sides.scales, base, row);
  }
  __device__ SharedAddress zeros_of(const SideArrays& sides, int row) const {
    return origin(sides, sides.zeros, zeros_base(sides), row);
  }

 private:
  __device__ SharedAddress zeros_base(const SideArrays& sides) const {
    return base + capacity * sides.scales.pitch;
  }

  __device__ SharedAddress origin(const SideArrays& sides, const SideArray& array, SharedAddress first,
                                  int row) const {
    const uint32_t skipped = sides.group.divide(first_input) * array.entry_bytes;
    const auto start =
        static_cast<uint32_t>(reinterpret_cast<uintptr_t>(array.row_at(batch, first_row + row)));
    return first + row * array.pitch + (start + skipped) % 16 - skipped;
  }

  __device__ void request(const SideArray& array, SharedAddress to, int first_group, int rows, int thread,
                          int threads) const {
    if (!array.data) return;
    const int skipped = first_group * array.entry_bytes;
    const char* first = array.row_at(batch, first_row) + skipped;
    const auto for_each_piece = [&](auto copy) {
#pragma unroll 1
      for (int i = thread; i < rows * array.pieces.value; i += threads) {
        const uint32_t row = array.pieces.divide(i);
        const char* start = first + row * array.row_stride;
        const int byte = 16 * (i - row * array.pieces.value) - reinterpret_cast<uintptr_t>(start) % 16;
        copy(to + 16 * i, start + byte, max(0, min(16, array.row_bytes - skipped - byte)));
      }
    };
    if (first_row + rows <= array.safe_rows) return for_each_piece(copy_some_async);
    for_each_piece(
        [&](SharedAddress piece, const char* from, int bytes) { array.copy_piece(piece, from, bytes); });
  }
};

// Adds the accumulators of a span of inputs to the totals, under the scales of a thread's two weight rows.
template <class Accumulator, int kN8>
__device__ inline void add_span(float (&sums)[kN8][4], const Accumulator (&span)[kN8][4], float upper_scale,
                                float lower_scale) {
#pragma unroll
  for (int i = 0; i < 4 * kN8; ++i) {
    sums[i / 4][i % 4] = fmaf(static_cast<float>(span[i / 4][i % 4]), i % 4 < 2 ? upper_scale : lower_scale,
                              sums[i / 4][i % 4]);
  }
}

}  // namespace decodeops::gemv
