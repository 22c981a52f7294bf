// Sorts the pairs by expert, and cuts each expert's into tiles.
#include <algorithm>

#include "device/launch.cuh"
#include "gemv/many_rows/plan.cuh"

namespace decodeops::gemv {
namespace {

constexpr int kThreads = kMaxExperts;

struct SortCall : Problem {
  int tile_columns = 0, row_tiles = 0;
  int clusters = 0, splits = 1;  // Of the product
  ExpertTiles* tiles = nullptr;
  int* sorted_pairs = nullptr;
};

struct SortShared {
  unsigned places[kMaxExperts];  // First the count of each expert's pairs, and then where its next one goes
  int2 by_warp[kThreads / kWarpSize];
};

template <class Visit>
__device__ inline void for_each_pair(const SortCall& call, Visit visit) {
  constexpr int kAtOnce = 4;
#pragma unroll 1
  for (int first = threadIdx.x; first < call.pairs(); first += kAtOnce * kThreads) {
    PendingIndex ids[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kThreads < call.pairs()) ids[i].fetch(call.routing.ids, first + i * kThreads);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kThreads < call.pairs()) visit(first + i * kThreads, local_expert(call, ids[i].get()));
    }
  }
}

// For an expert with the listed tiles from `first` up to `end`, of `listed` in all. A last wave is split if
// there is a cluster for each of its tiles, but not from amid an expert of several: which of those has a pair
// changes from run to run, and a split changes its bits.
__device__ inline void count_tiles(const SortCall& call, int first, int end, int listed) {
  const int all = listed * call.row_tiles, last_wave = all % (call.clusters * call.splits);
  const int whole = call.splits > 1 && last_wave <= call.clusters ? all - last_wave : all;
  const bool decides =
      whole == all ? threadIdx.x == 0 : first * call.row_tiles <= whole && whole < end * call.row_tiles;
  if (decides) call.tiles->counts = {end - first == 1 ? whole : all, all};
}

// A thread takes an expert. An expert's pairs come in any order: a column's place changes none of its bits.
__device__ inline void sort(const SortCall& call, SortShared& shared) {
  const int expert = threadIdx.x, warp = threadIdx.x / kWarpSize;
  shared.places[expert] = 0;
  __syncthreads();
  if (!call.constant_weights) wait_for_prior_kernels();
  for_each_pair(call, [&](int, int chosen) {
    if (chosen >= 0) atomicAdd(shared.places + chosen, 1);
  });
  __syncthreads();

  const int count = shared.places[expert], tiles = ceil_div(count, call.tile_columns);
  int2 end = {inclusive_sum(count), inclusive_sum(tiles)};
  if (lane_id() == kWarpSize - 1) shared.by_warp[warp] = end;
  __syncthreads();
  const int2 earlier = lane_id() < warp ? shared.by_warp[lane_id()] : int2{0, 0};
  end.x += sum_lanes(earlier.x), end.y += sum_lanes(earlier.y);
  shared.places[expert] = end.x - count;
  __syncthreads();

  if (call.constant_weights) wait_for_prior_kernels();
  ExpertTile* tile = call.tiles->tiles + end.y - tiles;
#pragma unroll 1
  for (int first = end.x - count; first < end.x; first += call.tile_columns)
    *tile++ = {static_cast<uint32_t>(min(call.tile_columns, end.x - first)), threadIdx.x,
               static_cast<uint32_t>(first), tiles == 1};
  count_tiles(call, end.y - tiles, end.y, sum_lanes(shared.by_warp[lane_id()].y));
  for_each_pair(call, [&](int pair, int chosen) {
    if (chosen >= 0) call.sorted_pairs[atomicAdd(shared.places + chosen, 1)] = pair;
    call.routing.note_pair(pair, chosen >= 0);
  });
}

// No tile will write the outputs of a pair whose expert is not here. A warp takes a pair.
__device__ inline void write_zeros(const SortCall& call, int block, int blocks) {
  const Rows<2>& out = call.epilogue.out;
  wait_for_prior_kernels();
#pragma unroll 1
  for (int pair = block * warp_count() + threadIdx.x / kWarpSize; pair < call.pairs();
       pair += blocks * warp_count()) {
    if (local_expert(call, load_index(call.routing.ids, pair)) >= 0) continue;
#pragma unroll 1
    for (int i = lane_id(); i < out.stride[1]; i += kWarpSize)
      store_float(out.data, pair * out.stride[1] + i, out.dtype, 0);
  }
}

__global__ void __launch_bounds__(kThreads) sort_pairs_kernel(const __grid_constant__ SortCall call) {
  let_next_kernel_start();  // The product reads nothing before its own wait
  blockIdx.x == 0 ? sort(call, at<SortShared>(dynamic_shared()))
                  : write_zeros(call, blockIdx.x - 1, gridDim.x - 1);
}

int64_t tile_list_bytes(const Problem& problem) {
  return sizeof(ExpertTiles) +
         (problem.batches + problem.pairs() / width_step(kNarrowColumns, true)) * sizeof(ExpertTile);
}

}  // namespace

int64_t sorting_bytes(const Problem& problem) {
  return tile_list_bytes(problem) + problem.pairs() * sizeof(int);
}

void sort_pairs(TileCall& product, int clusters, char* scratch, const Gpu& gpu) {
  const Scheduler& scheduler = product.scheduler;
  const SortCall call = {product,
                         scheduler.tile_columns,
                         scheduler.row_tiles.value,
                         clusters,
                         scheduler.splits.value,
                         reinterpret_cast<ExpertTiles*>(scratch),
                         reinterpret_cast<int*>(scratch + tile_list_bytes(product))};
  const int zeroing_blocks = call.routing.kept_pairs ? 0
                                                     : std::min(ceil_div(call.pairs(), kThreads / kWarpSize),
                                                                gpu.device.multiprocessors - 1);
  launch<sort_pairs_kernel>(gpu, {dim3(1 + zeroing_blocks), kThreads, sizeof(SortShared)}, call);
  product.scheduler.experts = call.tiles, product.sorted_pairs = call.sorted_pairs;
}

}  // namespace decodeops::gemv
