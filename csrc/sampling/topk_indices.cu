// topk_indices: the places of each row's k best logits, in rising order.
//
// A cluster has a row, and each of its warps a run of tiles. One pass finds the range of the values, the
// search finds the k-th rank, and a last pass writes out what reaches it.
#include "device/token_table.cuh"
#include "sampling/search.cuh"

namespace decodeops::sampling {
namespace {

struct TopkCall : TopkParams {
  Divisor page_size;
};

// A warp's run of a row. NaN reads as infinity. Past the row's end lies -inf, which ranks below all the rest.
class Run {
 public:
  __device__ Run(const Rows<1>& logits, int length) : logits_(logits), length_(length) {
    const int tiles = ceil_div(length, kTileTokens), warps = Cluster::blocks() * warp_count();
    const int warp = blockIdx.y * warp_count() + warp_id();
    first_tile_ = warp * tiles / warps, end_tile_ = (warp + 1) * tiles / warps;
  }

  __device__ int first() const { return first_tile_ * kTileTokens; }
  __device__ bool has(int index) const { return index >= first() && index < end_tile_ * kTileTokens; }
  __device__ static int index(int tile, int i) {
    return lane_quad(tile, i / kQuadSize) * kQuadSize + i % kQuadSize;
  }

  // Calls visit(the lane's values, tile).
  template <class Visit>
  __device__ void for_each_tile(Visit visit) const {
    FilterParams row = {logits_};
    row.columns = length_;
#pragma unroll 1
    for (int tile = first_tile_; tile < end_tile_; ++tile) {
      if (tile + 1 < end_tile_) prefetch_tile(row, tile + 1);
      float values[kLaneTokens];
      load_tokens<kQuadSize>(values, row, index(tile, 0));
#pragma unroll
      for (float& value : values) value = fminf(value, INFINITY);
      visit(values, tile);
    }
  }

  // As Row's. It also counts this thread's tokens above `high`, which spares a pass.
  template <class Visit>
  __device__ void for_each_between(Rank low, Rank high, Visit visit) const {
    above = 0;
    for_each_tile([&](const float (&values)[kLaneTokens], int tile) {
#pragma unroll
      for (int i = 0; i < kLaneTokens; ++i) {
        if (!reaches(values[i], index(tile, i), low)) continue;
        reaches(values[i], index(tile, i), high + 1) ? void(++above) : visit(values[i], index(tile, i));
      }
    });
  }

  mutable uint32_t above = 0;

 private:
  const Rows<1>& logits_;
  const int length_;
  int first_tile_, end_tile_;
};

// The tokens from rank `floor` up are chosen, and so many of them lie before a warp's run.
struct Choice {
  Rank floor;
  int earlier;
};

__device__ Choice choose(Cluster& cluster, const Run& run, int k) {
  float best = -INFINITY,
        least = INFINITY;  // The second passes over masked tokens, or they would blunt the bins
  run.for_each_tile([&](const float (&values)[kLaneTokens], int) {
#pragma unroll
    for (const float value : values) {
      best = fmaxf(best, value);
      if (value > -INFINITY) least = fminf(least, value);
    }
  });
  const uint2 keys = cluster.greatest({key_of(best), key_of(-least)});

  const auto one = [](float) { return Amount{1}; };
  Search search(cluster, run, one, false, floor_of(-INFINITY), rank_of(value_of_key(keys.x), 0), k);
  search.narrow(-value_of_key(keys.y), [&](Amount) { return search.remaining; });
  search.is_crowded = false;  // Only a gather finds out that all the tokens tie
  search.finish();

  const int listed = static_cast<int>(search.remaining);
  uint32_t count = run.above;
#pragma unroll 1
  for (int slot = lane_id(); slot < listed; slot += kWarpSize)
    count += run.has(index_of(Cluster::list()[slot]));
  count = __reduce_add_sync(kAllLanes, count);
  const int warp = warp_id();
  if (lane_id() == 0) cluster.outbox()[warp] = count;
  cluster.post();
  uint32_t earlier = 0;
#pragma unroll
  for (int block = 0; block < kMaxClusterSize; ++block) {
    const int warps = block < int(blockIdx.y) ? warp_count() : block == int(blockIdx.y) ? warp : 0;
    if (lane_id() < warps) earlier += static_cast<uint32_t>(cluster.read(block, lane_id()));
  }
  return {Cluster::list()[listed - 1], static_cast<int>(__reduce_add_sync(kAllLanes, earlier))};
}

// What a quad's first token is written as: its index, its slot, or a negative number if its page is bad.
__device__ int place_of(const TopkCall& call, Indices pages, int index) {
  if (!call.table.pages.indices.data) return index;
  const int entry = call.page_size.divide(index);
  const int64_t slot = int64_t{load_index(pages, entry) - int64_t{entry}} * call.page_size.value + index;
  return slot < 0 || slot > INT32_MAX ? -1 : static_cast<int>(slot);
}

__device__ void write_choice(const TopkCall& call, const Run& run, Choice choice, int32_t* out) {
  const Indices pages = pages_of(call.table, blockIdx.x);
  run.for_each_tile([&](const float (&values)[kLaneTokens], int tile) {
    uint32_t chosen = 0, counts = 0;  // A bit for each token, and a byte for each quad
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i)
      chosen |= uint32_t{reaches(values[i], Run::index(tile, i), choice.floor)} << i;
    int places[kLaneQuads];
#pragma unroll
    for (int quad = 0; quad < kLaneQuads; ++quad) {
      const int count = __popc(chosen >> quad * kQuadSize & 0xF);
      counts |= count << 8 * quad;
      places[quad] = count > 0 ? place_of(call, pages, Run::index(tile, quad * kQuadSize)) : 0;
    }
    const uint32_t through = inclusive_sum(counts), totals = from_lane(through, kWarpSize - 1);
#pragma unroll
    for (int quad = 0; quad < kLaneQuads; ++quad) {
      int at = choice.earlier + ((through - counts) >> 8 * quad & 0xFF);
#pragma unroll
      for (int i = 0; i < kQuadSize; ++i) {
        if (chosen >> (quad * kQuadSize + i) & 1) out[at++] = places[quad] < 0 ? kBadSlot : places[quad] + i;
      }
      choice.earlier += totals >> 8 * quad & 0xFF;
    }
  });
}

__global__ void __launch_bounds__(kMaxThreads) topk_indices_kernel(const __grid_constant__ TopkCall call) {
  Cluster cluster;
  wait_for_prior_kernels();
  let_next_kernel_start();
  const int checked = length_of(call.table, blockIdx.x), length = max(checked, 0);
  const Run run(call.logits, length);
  int32_t* const out = call.out + int64_t{blockIdx.x} * call.k;
#pragma unroll 1
  for (int i = length + blockIdx.y * blockDim.x + threadIdx.x; i < call.k;
       i += Cluster::blocks() * blockDim.x)
    out[i] = checked < 0 ? kBadSlot : -1;
  const Choice all = {rank_of(-INFINITY, length - 1), run.first()};
  write_choice(call, run, length > call.k ? choose(cluster, run, call.k) : all, out);
  cluster.disband();
}

}  // namespace

// The host knows no lengths. So clusters are as large as still runs all rows at once, but no larger than the
// longest row can use.
void topk_indices(const TopkParams& params, const Gpu& gpu) {
  const int rows = params.table.tokens, tiles = ceil_div(params.table.max_length, kTileTokens);
  int blocks = std::clamp(ceil_div(tiles, kMaxThreads / kWarpSize), 1, kMaxClusterSize);
  while (blocks > 1 && gpu.device.clusters[blocks] < rows) --blocks;
  int threads = rows > gpu.device.multiprocessors ? kMaxThreads / 2 : kMaxThreads;
  while (threads > kMinThreads && threads / 2 >= tiles * kWarpSize) threads /= 2;
  launch<topk_indices_kernel>(gpu, {dim3(rows, blocks), threads, sizeof(Cluster::Memory), blocks},
                              TopkCall{params, Divisor(params.table.page_size)});
}

}  // namespace decodeops::sampling
