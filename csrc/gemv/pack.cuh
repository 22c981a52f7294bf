// Packs x as a format's B operand, where TMA cannot take it as it is: after the norm and x_perm, in the
// operand's dtype, in the order that the format decodes weights in, and padded with zeros to whole k-tiles.
#pragma once

#include "device/block.cuh"
#include "device/launch.cuh"
#include "gemv/activations.cuh"
#include "gemv/experts/kernels.h"
#include "gemv/many_rows/call.cuh"

namespace decodeops::gemv {

constexpr int kPackThreads = 256;

struct PackCall : Problem {
  int k_tiles = 0, columns_per_row_log2 = 0;
  uint4* packed = nullptr;  // [batch, column, octet]
  float* scales = nullptr;  // [batch, column, k-tile], where the format rescales x

  // With experts, the columns are the pairs, sorted by expert.
  SortedPairs sorted = {};
  Divisor top_k = {};
  int* kept_pairs = nullptr;
  ExpertTiles* expert_tiles = nullptr;
  int tile_columns = 0;
};

struct PackShared {
  uint32_t pairs[4 * kPackThreads];
  float by_warp[kPackThreads / kWarpSize];
  int tiles_by_warp[kPackThreads / kWarpSize];
};

// Rounds as the rmsnorm op does. Every block of a row adds up all of its squares.
__device__ inline void normalize_x(Octet& x, const Problem& p, int m, int octet, PackShared& shared) {
  const Octet weight = load_permuted(p, p.norm_weight.data, p.norm_weight.dtype, octet);
  float squares = 0;
#pragma unroll 2
  for (int i = threadIdx.x; i < p.k / 8; i += kPackThreads) {
    for (const float value : load_octet(row_at(p.x, 0, m), i, p.x.dtype).value)
      squares = fmaf(value, value, squares);
  }
  squares = reduce_block(squares, 0.0f, shared.by_warp, [](float mine) { return sum_lanes(mine); });
  if (8 * octet >= p.k) return;
  const float scale = rsqrtf(squares / p.k + p.norm_eps);
#pragma unroll
  for (int i = 0; i < 8; ++i) x[i] = x[i] * weight[i] * scale;
  if (p.x.dtype != DType::f32) x = unpack_octet(pack_octet(x, p.x.dtype), p.x.dtype);
}

// Cuts each expert's columns into tiles. A thread takes a run of experts.
__device__ inline void list_expert_tiles(const PackCall& call, PackShared& shared) {
  constexpr int kRun = kMaxExperts / kPackThreads;
  int offsets[kRun + 1], count = 0;
#pragma unroll
  for (int i = 0; i <= kRun; ++i)
    offsets[i] = call.sorted.offsets[min(static_cast<int>(threadIdx.x) * kRun + i, call.batches)];
#pragma unroll
  for (int i = 0; i < kRun; ++i) count += ceil_div(offsets[i + 1] - offsets[i], call.tile_columns);
  int next = inclusive_sum(count) - count;
  if (lane_id() == kWarpSize - 1) shared.tiles_by_warp[threadIdx.x / kWarpSize] = next + count;
  __syncthreads();
  for (uint32_t warp = 0; warp < threadIdx.x / kWarpSize; ++warp) next += shared.tiles_by_warp[warp];
  ExpertTile* tiles = call.expert_tiles->tiles;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
#pragma unroll 1
    for (int first = offsets[i]; first < offsets[i + 1]; first += call.tile_columns) {
      tiles[next++] = {first, static_cast<int16_t>(threadIdx.x * kRun + i),
                       static_cast<uint8_t>(min(call.tile_columns, offsets[i + 1] - first)),
                       offsets[i + 1] - offsets[i] <= call.tile_columns};
    }
  }
  if (threadIdx.x == kPackThreads - 1) call.expert_tiles->count = next;
}

// No tile will write the outputs of a pair whose expert is not here.
__device__ inline void settle_pair(const PackCall& call, int pair, bool is_here) {
  if (call.kept_pairs) {
    if (threadIdx.x == 0) call.kept_pairs[pair] = is_here ? pair : -1;
  } else if (!is_here) {
#pragma unroll 1
    for (int i = threadIdx.x; i < call.out.stride[1]; i += kPackThreads)
      store_float(call.out.data, pair * call.out.stride[1] + i, call.out.dtype, 0);
  }
}

// The grid is [row of x or pair, slice of a row's octets, batch]. The fourth column of an fp32 row stays
// unwritten: a column of B reaches no other column of the product.
template <class Format>
__global__ void __launch_bounds__(kPackThreads) pack_x_kernel(const __grid_constant__ PackCall call) {
  constexpr int kTileOctets = kTileInputs / 8;
  constexpr bool kIsHalfOperand = kIsHalf<typename Format::Operand>;
  auto& shared = at<PackShared>(dynamic_shared());
  const int octet = blockIdx.y * kPackThreads + threadIdx.x, k_tile = octet / kTileOctets;
  int m = blockIdx.x, batch = blockIdx.z;
  int64_t first_column = (int64_t{batch} * call.m + m) << call.columns_per_row_log2;
  wait_for_prior_kernels();
  let_next_kernel_start();  // Only now: the product reads the weights before its own wait

  if (call.sorted.places) {
    const int pair = blockIdx.x;
    first_column = call.sorted.places[pair];
    if (pair == 0 && blockIdx.y == 0) list_expert_tiles(call, shared);
    if (blockIdx.y == 0) settle_pair(call, pair, first_column >= 0);
    if (first_column < 0) return;
    batch = call.top_k.divide(pair), m = pair - batch * call.top_k.value;  // x is [token, choice, K]
  }

  const auto write = [&](int term, uint4 arranged) {
    const uint32_t pairs[] = {arranged.x, arranged.y, arranged.z, arranged.w};
    uint32_t* tile = shared.pairs + threadIdx.x / kTileOctets * (4 * kTileOctets);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) tile[Format::place_of(threadIdx.x % kTileOctets, i)] = pairs[i];
    __syncwarp();
    if (k_tile >= call.k_tiles) return;
    call.packed[(first_column + term) * call.k_tiles * kTileOctets + octet] =
        at<uint4>(shared.pairs + 4 * threadIdx.x);
  };
  if (kIsHalfOperand && call.x.dtype == DType::e2m1x2) {
    Fp4Octet x;
    x.fetch(call, batch, m, octet);
    return write(0, x.arranged());
  }
  const bool is_bytes = kIsHalfOperand && call.has_byte_x();
  const float given_scale = Format::kRescalesX && is_bytes && k_tile < call.k_tiles
                                ? element_at(call.bytes.x_scales, batch, m, k_tile)
                                : 1;
  Octet x = is_bytes ? load_byte_x(call, batch, m, octet) : load_x(call, batch, m, octet);
  if (call.norm_weight.data) normalize_x(x, call, m, octet, shared);
#pragma unroll 1
  for (int i = 0; i < (call.columns_per_row_log2 ? 3 : 1); ++i) {
    Octet term = call.columns_per_row_log2 ? take_term(x) : x;
    if constexpr (Format::kRescalesX) {
      const float scale = given_scale * rescale_for_fp16(term);
      if (octet % kTileOctets == 0 && k_tile < call.k_tiles)
        call.scales[(first_column + i) * call.k_tiles + k_tile] = scale;
    }
    write(i, arrange<Format>(pack_octet(term, kIsHalfOperand ? DType::f16 : DType::bf16)));
  }
}

inline int64_t packed_row_bytes(int k) { return int64_t{2} * round_up(k, kTileInputs); }

// `rows` counts those of one matrix, or the pairs.
template <class Format>
void pack_x(PackCall call, int rows, const Gpu& gpu) {
  call.k_tiles = ceil_div(call.k, kTileInputs);
  const dim3 grid(rows, ceil_div(call.k_tiles * kTileInputs / 8, kPackThreads),
                  call.sorted.places ? 1 : call.batches);
  launch<pack_x_kernel<Format>>(gpu, {grid, kPackThreads, sizeof(PackShared)}, call);
}

}  // namespace decodeops::gemv
