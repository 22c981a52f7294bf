// topk_indices: the places of each row's k best logits, in rising order.
//
// A cluster has a row, and each of its warps a run of tiles. A first pass counts the tokens in bins that a
// sample of the row suggests. A second marks those above the k-th best's bin with a bit each, and lists those
// in it, as a rule a few dozen. If they are many more, sampling's search goes on from that bin. The best of
// the list are marked too, and the result is read off the marks.
#include "core/dispatch.h"
#include "device/tile.cuh"
#include "device/token_table.cuh"
#include "sampling/search.cuh"

namespace decodeops::sampling {
namespace {

// Such a block fits on a multiprocessor beside those of indexer_logits, and so starts early.
constexpr int kThreads = 512, kWarps = kThreads / kWarpSize;
constexpr int kCodes = kWarpSize * kWarpSize;  // Of the histogram. One more takes all that lies below
constexpr int kMostListed = 256;               // Without the search
constexpr int kMostMarks = 16 << 10, kMostStaged = 4096;  // In shared memory

using Marks = uint16_t;  // A bit for each of a lane's tokens in a tile

struct TopkCall : TopkParams {
  Divisor page_size, cluster_warps;
  int block_marks = 0;
  Marks* marks = nullptr;  // [rows, blocks, block_marks], if shared memory may be too small
};

// kCodes equal steps down from the value origin - span. The span is a power of two and differences are
// rounded up, so that going back from a code is exact, as it is for Bins. These take no integer arithmetic.
struct alignas(16) Steps {
  float origin, span, per_span;

  // Where in a histogram the value counts. NaN gets the first bin, as infinity does.
  __device__ uint32_t& bin_of(float value, uint32_t* histogram) const {
    constexpr float kBase = (1 << 23) / kCodes;  // Where floats are 1 / kCodes apart
    const float fraction = __saturatef(fmaf(__fsub_ru(origin, value), per_span, -1));
    const SharedAddress base = pinned(shared_address(histogram) - 4 * bits_as<uint32_t>(kBase));
    return at<uint32_t>(shared_pointer(base + 4 * bits_as<uint32_t>(__fsub_ru(fraction, -kBase))));
  }

  __device__ float lowest_in(int code) const {
    return code == kCodes ? -INFINITY : __fsub_ru(origin, span * (1 + code * (1.f / kCodes)));
  }
};

// The values from `bottom` up to, but without, `ceiling`. That is NaN if there is none.
struct alignas(16) Bracket {
  float bottom, ceiling;
  uint32_t size, remaining;  // How many tokens it has, and how many of them are among the best k
};

enum Message { kRunCounts, kBinCounts, kListed, kMessages };  // What the blocks of a cluster send each other

// The marks follow it.
struct Shared {
  union {
    Cluster::Memory search;
    struct {
      alignas(128) uint32_t histogram[kCodes + kWarpSize];
      uint32_t counts[kListed][1 + kMaxClusterSize][kWarpSize];  // The block's own, and then each one's
      Rank list[kMostListed];
    } first;
    int32_t staged[kMostStaged];
  };
  Barrier landed[kMessages];
  Steps steps;
  Bracket bracket;
  int length;
  uint32_t first_slot, next_slot;  // Of the block's part of the list
  uint32_t marked[1 + kWarps];     // By the blocks before this one, and then by each warp
};

__device__ inline Shared& shared() { return at<Shared>(dynamic_shared()); }
__device__ inline Marks* shared_marks() { return &at<Marks>(&shared() + 1); }

// Two of a row's tokens for each lane of the first warp, on their way from memory.
template <DType kDType>
class Sample {
 public:
  __device__ void fetch(const char* row, uint32_t length) {
    if (threadIdx.x >= kWarpSize || length == 0) return;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      tokens_[i] = (&at<Bits>(row))[(4 * threadIdx.x + 2 * i + 1) * length / (4 * kWarpSize)];
  }

  // They cover the finite values, and room is left mostly above them, where the k-th best of a long row is.
  __device__ Steps steps() const {
    float best = -FLT_MAX, least = FLT_MAX;
#pragma unroll
    for (const Bits token : tokens_) {
      const float value = load_float(&token, 0, kDType);
      if (fabsf(value) < 0x1p120f) best = fmaxf(best, value), least = fminf(least, value);
    }
    const auto greatest = [](float x) { return value_of_key(__reduce_max_sync(kAllLanes, key_of(x))); };
    best = greatest(best), least = -greatest(-least);
    if (best < least) best = least = 0;
    const int field = exponent_field(fmaxf(1.5f * (best - least), 0x1p-100f)) + 1;
    const float span = power_of_two(field);
    return {best + 0.875f * (span - (best - least)) + span, span, power_of_two(254 - field)};
  }

 private:
  using Bits = std::conditional_t<kDType == DType::f32, float, uint16_t>;
  Bits tokens_[2] = {};
};

// values[i] without an array in local memory.
template <int kCount>
__device__ inline float pick(const float (&values)[kCount], int i) {
  if constexpr (kCount == 1) {
    return values[0];
  } else {
    float half[kCount / 2];
#pragma unroll
    for (int j = 0; j < kCount / 2; ++j) half[j] = i & 1 ? values[2 * j + 1] : values[2 * j];
    return pick(half, i >> 1);
  }
}

__device__ inline int32_t* own_result(const TopkCall& call) {
  return call.out + int64_t{blockIdx.x} * call.k;
}

// Writes the token index_at(i) to every so many places of the result: as it is, or as its slot.
template <class IndexAt>
__device__ inline void write_places(const TopkCall& call, uint32_t first, uint32_t end, uint32_t step,
                                    IndexAt index_at) {
  constexpr int kAtOnce = 5;
#pragma unroll 1
  for (; first < end; first += kAtOnce * step) {
    int places[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) places[i] = first + i * step < end ? index_at(first + i * step) : 0;
    if (call.table.pages.indices.data) {
      const Indices pages = pages_of(call.table, blockIdx.x);
      PendingIndex pending[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) pending[i].fetch(pages, call.page_size.divide(places[i]));
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int64_t slot =
            (int64_t{pending[i].get()} - call.page_size.divide(places[i])) * call.page_size.value + places[i];
        places[i] = slot < 0 || slot > INT32_MAX ? kBadSlot : static_cast<int>(slot);
      }
    }
    int32_t* const out = pinned(own_result(call) + first);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * step < end) out[i * step] = places[i];
    }
  }
}

// A warp's run of a row. NaN counts as infinity. The last tile is padded with -inf.
template <DType kDType>
class Run {
 public:
  __device__ Run(const TopkCall& call, Marks* marks) : call_(call), marks_(marks) {}

  __device__ void find(int length) {
    const int tiles = ceil_div<uint32_t>(length, kTileTokens);
    // One block is done with a tile for each warp before a cluster would be.
    length_ = length, blocks_ = tiles <= kWarps ? 1 : gridDim.y;
    warp_tiles_ = call_.cluster_warps.divide(tiles + call_.cluster_warps.value - 1);
    block_tile_ = blockIdx.y * kWarps * warp_tiles_;
    first_tile_ = block_tile_ + warp_ * warp_tiles_, end_tile_ = min(first_tile_ + warp_tiles_, tiles);
  }

  __device__ void start() const {
    if (first_tile_ < end_tile_) load(first_tile_, first_tile_ + 1);
  }

  __device__ void start_at_end() const {
    if (first_tile_ < end_tile_) load(end_tile_ - 1, end_tile_ - 2);
  }

  __device__ const char* row() const { return row_; }
  __device__ int block_marks() const { return warp_tiles_ * kThreads; }
  __device__ int length() const { return length_; }
  __device__ int blocks() const { return blocks_; }

  // After start().
  __device__ void count(Steps steps) const {
#pragma unroll 1
    for (int tile = first_tile_; tile < end_tile_;) {
#pragma unroll
      for (const float value : values_) atomicAdd(&steps.bin_of(value, shared().first.histogram), 1u);
      if (++tile < end_tile_) load(tile, tile + 1);
    }
    const int padding = end_tile_ * kTileTokens - length_;
    if (lane_id() == 0 && first_tile_ < end_tile_ && padding > 0)
      atomicAdd(shared().first.histogram + kCodes, 0u - padding);
  }

  // Marks the tokens from `ceiling` up. Of those from `bottom` up to it, it marks the ones for which
  // visit(value, index) says so. It goes backwards: from the tile that count() has left in the registers,
  // through those in L2.
  template <class Visit>
  __device__ void mark(float bottom, float ceiling, Visit visit) const {
    uint32_t marked = 0;
#pragma unroll 1
    for (int tile = end_tile_ - 1; tile >= first_tile_;) {
      uint32_t above = bits_from(ceiling) & (ceiling == ceiling ? ~0u : 0);
#pragma unroll 1
      for (uint32_t close = bits_from(bottom) ^ above; close != 0;) {
        const int i = 31 - __clz(close), index = lane_quad(tile, i >> 2) * kQuadSize + (i & 3);
        close ^= 1 << i;
        above |= uint32_t{visit(fminf(pick(values_, i), INFINITY), index)} << i;
      }
      marks_of(tile)[lane_id()] = above;
      marked += __popc(above);
      if (--tile >= first_tile_) load(tile, tile - 1);
    }
    marked = __reduce_add_sync(kAllLanes, marked);
    if (lane_id() == 0) shared().marked[1 + warp_] = marked;
  }

  // Any token of the row, by any thread.
  __device__ void mark_one(uint32_t index) const {
    const int tile = index / kTileTokens, quad = index / kQuadSize;
    if (tile >= block_tile_ + kWarps * warp_tiles_) return;
    const int owner = tile < block_tile_ ? 0 : 1 + int(__fdividef(tile - block_tile_ + 0.5f, warp_tiles_));
    atomicAdd(shared().marked + owner, 1u);
    const int bit = quad / kWarpSize % kLaneQuads * kQuadSize + index % kQuadSize + quad % 2 * kLaneTokens;
    if (owner > 0) atomicAdd(&at<uint32_t>(marks_of(tile)) + quad % kWarpSize / 2, 1u << bit);
  }

  // The lanes cut the run into equal parts, and list their marks in `indices`, from where they go to the
  // result.
  __device__ void write_marked(int32_t* indices) const {
    const int count = end_tile_ - first_tile_, first = first_tile_ * kWarpSize + lane_id() * count;
    if (count <= 0) return;
    const uint32_t earlier =
        __reduce_add_sync(kAllLanes, lane_id() <= warp_ ? shared().marked[lane_id()] : 0);
    const uint32_t total = shared().marked[1 + warp_];
    uint32_t chosen = neighbours(first), own = __popc(chosen);
#pragma unroll 1
    for (int i = 1; i < count; ++i) own += __popc(neighbours(first + i));
    int32_t* entry = indices + (earlier + inclusive_sum(own) - own);
    if (count == 1) {  // The marks of a short row are dense
#pragma unroll
      for (int bit = 0; bit < kLaneTokens; ++bit) {
        if (chosen >> bit & 1) *entry++ = first * kLaneTokens + bit;
      }
    } else {
#pragma unroll 1
      for (int i = first; i < first + count; ++i) {
#pragma unroll 1
        for (chosen = neighbours(i); chosen != 0; chosen &= chosen - 1)
          *entry++ = i * kLaneTokens + 31 - __clz(chosen & -chosen);
      }
    }
    __syncwarp();
    write_places(call_, earlier + lane_id(), earlier + total, kWarpSize, [&](int i) { return indices[i]; });
  }

 private:
  __device__ Marks* marks_of(int tile) const { return marks_ + uint32_t(tile - block_tile_) * kWarpSize; }

  // The marks of the 16 tokens from 16 * i on, which four lanes have made.
  __device__ uint32_t neighbours(uint32_t i) const {
    const uint2 four = at<uint2>(marks_of(i / kWarpSize) + i % 8 * 4);
    const int shift = i % kWarpSize / 8 * kQuadSize;
    const uint32_t quads = (four.x >> shift & 0xF000F) | (four.y >> shift & 0xF000F) << 8;
    return (quads | quads >> 12) & 0xFFFF;
  }

  // Of the values that are not below this one. They add up in a float, since the GPU has twice the units for
  // that.
  __device__ uint32_t bits_from(float least) const {
    float bits = 0x1p23f;
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) bits = fmaf(float(!(values_[i] < least)), 1 << i, bits);
    return bits_as<uint32_t>(bits) & 0xFFFF;
  }

  __device__ void load(int tile, int next) const {
    FilterParams row = {{row_, {0}, kDType}};
    row.columns = length_;
    load_tokens<kQuadSize>(values_, row, lane_quad(tile, 0) * kQuadSize);
    if (next >= first_tile_ && next < end_tile_) prefetch_tile(row, next);
  }

  const TopkCall& call_;
  char* const row_ = pinned(typed_row_at<kDType>(call_.logits, blockIdx.x));
  const int warp_ = warp_id();
  Marks* const marks_;  // The block's
  int length_, blocks_, warp_tiles_, block_tile_, first_tile_, end_tile_;
  mutable float values_[kLaneTokens] = {};
};

// A lane's count, summed over the cluster's blocks and over those before this one.
struct Counts {
  uint32_t all, earlier;
};

__device__ inline Counts across_blocks(uint32_t own, int blocks, Message message) {
  if (blocks == 1) return {own, 0};
  auto& inbox = shared().first.counts[message];
  Barrier& landed = shared().landed[message];
  if (lane_id() == 0) arrive_expecting(landed, blocks * sizeof(inbox[0]));
  inbox[0][lane_id()] = own;
  __syncwarp();
  const int first = lane_id() % 8 * 4;
#pragma unroll
  for (int block = lane_id() / 8, i = 0; i < kMaxClusterSize / 4; ++i, block += 4) {
    if (block < blocks)
      send_to_block(shared_address(inbox[1 + blockIdx.y] + first), block, at<float4>(inbox[0] + first),
                    landed);
  }
  landed.wait(0);
  Counts counts = {};
#pragma unroll
  for (int block = 0; block < kMaxClusterSize; ++block) {
    if (block == int(blockIdx.y)) counts.earlier = counts.all;
    counts.all +=
        inbox[1 + block][lane_id()] & (block < blocks ? ~0u : 0);  // Without a branch, the loads overlap
  }
  return counts;
}

// By one warp, whose lanes first take a run of bins each, and then the bins of one run.
__device__ inline void find_bracket(Steps steps, int blocks, uint32_t k) {
  const uint32_t* histogram = shared().first.histogram;
  uint32_t own = 0;
#pragma unroll
  for (int i = 0; i < kWarpSize / 4; ++i) {
    const uint4 four = load_shared(shared_address(histogram) + Swizzled<128>::offset(lane_id(), i));
    own += four.x + four.y + four.z + four.w;
  }
  const auto sum_before = [](int lane, uint32_t x) {
    return __reduce_add_sync(kAllLanes, lane_id() < lane ? x : 0);
  };
  const Counts runs = across_blocks(own, blocks, kRunCounts);
  const int run = __popc(__ballot_sync(kAllLanes, inclusive_sum(runs.all) < k)),
            code = run * kWarpSize + lane_id();
  k -= sum_before(run, runs.all);

  const Counts bins = across_blocks(histogram[code], blocks, kBinCounts);
  const uint32_t through = inclusive_sum(bins.all), before = through - bins.all;
  const uint32_t earlier =
      __reduce_add_sync(kAllLanes, (lane_id() < run ? runs.earlier : 0) + (through < k ? bins.earlier : 0));
  if (before < k && k <= through) {
    shared().bracket = {steps.lowest_in(code), code > 0 ? steps.lowest_in(code - 1) : NAN, bins.all,
                        k - before};
    shared().first_slot = shared().next_slot = bins.earlier;
    shared().marked[0] = earlier;
  }
}

// Every block gets a list of the bracket's tokens. Eight lanes then count the entries that beat one.
template <DType kDType>
__device__ inline void mark_by_list(const Run<kDType>& run, const Bracket& bracket) {
  constexpr int kLanes = kMaxClusterSize;
  Rank* const list = shared().first.list;
  run.mark(bracket.bottom, bracket.ceiling, [&](float value, int index) {
    if (index >= run.length()) return false;
    // An address that seemed the same for all lanes would have them merge their atomics, which takes longer.
    list[atomicAdd(&shared().next_slot + (index >> 31), 1u)] = rank_of(value, index);
    return false;
  });
  __syncthreads();
  const uint32_t lane = threadIdx.x % kLanes;
  if (run.blocks() > 1) {
    const uint32_t first = shared().first_slot, end = shared().next_slot;
    Barrier& landed = shared().landed[kListed];
    if (threadIdx.x == 0) arrive_expecting(landed, (bracket.size - (end - first)) * sizeof(Rank));
#pragma unroll 1
    for (uint32_t slot = first + threadIdx.x / kLanes; slot < end; slot += kThreads / kLanes) {
      if (lane != blockIdx.y && int(lane) < run.blocks())
        send_to_block(shared_address(list + slot), lane, list[slot], landed);
    }
    landed.wait(0);
  }
#pragma unroll 1
  for (uint32_t first = warp_id() * (kWarpSize / kLanes); first < bracket.size; first += kThreads / kLanes) {
    const uint32_t slot = first + lane_id() / kLanes;
    const Rank mine = slot < bracket.size ? list[slot] : 0;
    uint32_t place = 0;
#pragma unroll 1
    for (uint32_t other = lane; other < bracket.size; other += 4 * kLanes) {
#pragma unroll
      for (int i = 0; i < 4 * kLanes; i += kLanes)
        place += (other + i < bracket.size ? list[other + i] : 0) > mine;
    }
    if (sum_lanes<1, kLanes>(place) < bracket.remaining && lane == 0) run.mark_one(index_of(mine));
  }
  __syncthreads();
}

// The search's view of a row. Each pass finds its run anew, which leaves the search more registers.
template <DType kDType>
struct SearchedRow {
  const TopkCall& call;

  __device__ Run<kDType> run() const {
    const int64_t block = int64_t{blockIdx.x} * gridDim.y + blockIdx.y;
    Run<kDType> run(call, call.marks ? call.marks + block * call.block_marks : shared_marks());
    run.find(from_lane(shared().length, 0));
    return run;
  }

  // As Row's. It also marks the tokens above `high`.
  template <class Visit>
  __device__ void for_each_between(Rank low, Rank high, Visit visit) const {
    const Run<kDType> own = run();
    own.start_at_end();
    own.mark(value_of(low), value_of(high + (Rank{1} << 32)), [&](float value, int index) {
      const Rank rank = rank_of(value, index);
      if (rank >= low && rank <= high) visit(value, index);
      return rank > high;
    });
  }
};

// For a bracket, a row or a k that is too large for shared memory. Out of line, it takes no registers from
// the usual way.
template <DType kDType>
[[gnu::noinline]] __device__ void write_by_search(const TopkCall& call) {
  const Bracket bracket = shared().bracket;
  const SearchedRow<kDType> row = {call};
  Cluster cluster(row.run().blocks());
  const auto one = [](float) { return Amount{1}; };
  const Rank high = bracket.ceiling == bracket.ceiling ? floor_of(bracket.ceiling) - 1 : rank_of(INFINITY, 0);
  Search search(cluster, row, one, false, floor_of(bracket.bottom), high, bracket.remaining);
  search.finish();
  const uint32_t marked =
      __reduce_add_sync(kAllLanes, lane_id() < kWarps ? shared().marked[1 + lane_id()] : 0);
  if (threadIdx.x == 0) cluster.outbox()[0] = marked;
  cluster.post();
  const uint32_t earlier =
      __reduce_add_sync(kAllLanes, lane_id() < int(blockIdx.y) ? uint32_t(cluster.read(lane_id(), 0)) : 0);
  if (threadIdx.x == 0) shared().marked[0] = earlier;
  __syncthreads();
  const Run<kDType> run = row.run();
  for_each_slot(static_cast<int>(search.remaining),
                [&](int slot) { run.mark_one(index_of(Cluster::list()[slot])); });
  __syncthreads();
  cluster.disband();
  run.write_marked(own_result(call));
}

template <DType kDType>
__device__ inline void choose(const TopkCall& call, const Run<kDType>& run, const Sample<kDType>& sample) {
  const bool is_first_warp = warp_id() == 0;
  if (is_first_warp) {
    const Steps steps = sample.steps();
    if (lane_id() == 0) shared().steps = steps, shared().length = run.length();
  }
  __syncthreads();
  const Steps steps = shared().steps;
  run.count(steps);
  __syncthreads();
  if (is_first_warp) find_bracket(steps, run.blocks(), call.k);
  __syncthreads();
  const Bracket bracket = shared().bracket;
  if (from_lane(bracket.size, 0) > kMostListed || call.k > kMostStaged || run.block_marks() > kMostMarks)
    return write_by_search<kDType>(call);
  mark_by_list(run, bracket);
  run.write_marked(shared().staged);  // Scattered stores to global memory are slow
}

template <DType kDType>
__global__ void __launch_bounds__(kThreads, kIsHopper ? kMaxThreads / kThreads : 1)
    topk_indices_kernel(const __grid_constant__ TopkCall call) {
  warm_parameters(call);
  // A load into a uniform register would stall the warp at once, so the compiler must not see that it is one.
  const uint32_t own_row = from_lane(blockIdx.x + lane_id(), lane_id()) - lane_id();
  PendingIndex pending = fetch_index(call.table.lengths, own_row);
  for_each_slot(kCodes + kWarpSize, [](int bin) { shared().first.histogram[bin] = 0; });
  if (gridDim.y > 1) {
    if (lane_id() == 0 && threadIdx.x / kWarpSize < kMessages)
      shared().landed[threadIdx.x / kWarpSize].init_unfenced(1), fence_barrier_init();
    meet_cluster();  // A block must have started before another writes to it
  }
  Run<kDType> run(call, shared_marks());
  Sample<kDType> sample;
  const auto settled = [&] { return from_lane(checked_length(call.table, pending), 0); };
  int length = settled();
  run.find(max(length, 0));
  wait_for_prior_kernels();
  let_next_kernel_start();

  // The loads go by the early look at the length, and are repeated if that was not final.
  pending = fetch_index(call.table.lengths, own_row);
  sample.fetch(run.row(), max(length, 0)), run.start();
  if (length != settled()) {
    length = settled();
    run.find(max(length, 0));
    sample.fetch(run.row(), max(length, 0)), run.start();
  }
  if (length > call.k) {
    if (int(blockIdx.y) < run.blocks()) choose(call, run, sample);
    return;
  }
  const int own = blockIdx.y * kThreads + threadIdx.x, threads = gridDim.y * kThreads;
  write_places(call, own, max(length, 0), threads, [](int i) { return i; });
#pragma unroll 1
  for (int i = max(length, 0) + own; i < call.k; i += threads)
    own_result(call)[i] = length < 0 ? kBadSlot : -1;
}

}  // namespace

// The host knows no lengths. So clusters are as large as still runs all rows at once, but no larger than the
// longest row can use.
void topk_indices(const TopkParams& params, const Gpu& gpu) {
  const int rows = params.table.tokens, tiles = ceil_div(params.table.max_length, kTileTokens);
  int blocks = std::clamp(ceil_div(tiles, kWarps), 1, kMaxClusterSize);
  while (blocks > 1 && gpu.device.clusters[blocks] < rows) --blocks;
  TopkCall call = {params, Divisor(params.table.page_size), Divisor(blocks * kWarps),
                   kThreads * ceil_div(tiles, blocks * kWarps)};
  if (call.block_marks > kMostMarks)
    call.marks = static_cast<Marks*>(gpu.scratch(sizeof(Marks) * call.block_marks * rows * blocks));
  const int shared_bytes = sizeof(Shared) + sizeof(Marks) * std::min(call.block_marks, kMostMarks);
  with_float_type(params.logits.dtype, [&](auto dtype) {
    launch<topk_indices_kernel<decltype(dtype)::value>>(
        gpu, {dim3(rows, blocks), kThreads, shared_bytes, blocks}, call);
  });
}

}  // namespace decodeops::sampling
