// What multiply() is made of.
#pragma once

#include "device/launch_shape.cuh"
#include "gemv/formats/all.cuh"

namespace decodeops::gemv {

// The prologue as a launch of its own, which also brings x to the operand's dtype, and for many rows to the
// format's order, in whole k-tiles. Returns the problem that is left, whose x lies in `scratch`.
Problem pack_x(const Problem& problem, const Weights& weights, const Route& route, char* scratch,
               const Gpu& gpu);
int64_t packed_bytes(const Problem& problem, const Route& route);

// The mainloops take an x of the operand's dtype, and no prologue. The one for few rows also widens an 8-bit
// or FP4 x, and applies a norm whose weight has x's 16-bit dtype.
void few_rows(const Problem& problem, const Weights& weights, const Route& route, const Gpu& gpu);
bool fits_few_rows(const Problem& problem, const Weights& weights, const Route& route,
                   const DeviceFacts& device);

// With experts it needs `scratch` for sorting the pairs.
void many_rows(const Problem& problem, const Weights& weights, const Route& route, char* scratch,
               const Gpu& gpu);
int64_t sorting_bytes(const Problem& problem);

// For both of their plans.

Call make_call(const Problem& problem, const Weights& weights, const FormatFacts& format);

// Lays out a window of scales for so many rows, columns and k-tiles, and returns its bytes. Windows start at
// multiples of `first_k_tile_step`.
int size_window(Call& call, ScaleKind kind, int rows, int columns, int k_tiles, int first_k_tile_step);

// Where there is a multiprocessor for each block, asks for so much shared memory that no two can meet. A
// kernel that starts early takes whatever places are free, and would otherwise pair up on half of the GPU.
LaunchShape kept_alone(LaunchShape shape, const DeviceFacts& device);

}  // namespace decodeops::gemv
