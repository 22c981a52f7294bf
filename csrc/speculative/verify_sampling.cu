// verify_tree_sampling: accepts drafts with the target's probabilities, then draws one token from what is
// left.
//
// Probabilities are added as integers. Their sums are exact in any order, so a token does not depend on how
// its row was split, and the rejected drafts can be subtracted from a sum rather than looked for in the row.
#include <algorithm>

#include "device/launch.cuh"
#include "device/philox.cuh"
#include "device/warp.cuh"
#include "speculative/tree.cuh"

namespace decodeops::speculative {
namespace {

constexpr int kMaxThreads = kMaxNodes;
constexpr int kMaxWarps = kMaxThreads / kWarpSize;
constexpr int kBlocksPerMultiprocessor = 2;
constexpr int kLoadsInFlight = 20;
constexpr int kSiblingsInFlight = 4;
constexpr uint32_t kStream = 1;  // `sample` has 0, so the two are independent under one seed and offset

using Mass = unsigned long long;
constexpr int kMassBits = 40;

// NaN and negative values count as 0, and those above 1 as 1.
__device__ Mass mass_of(float probability) {
  return static_cast<Mass>(__saturatef(probability) * static_cast<float>(Mass{1} << kMassBits));
}

struct Randomness {
  Mass coin;  // For the node's children: below 2^kMassBits
  Mass draw;  // For the token after it, if the path ends there: a fraction of 2^64
};

__device__ Randomness node_randomness(int64_t seed, int64_t offset, uint32_t node) {
  const auto key = bits_as<uint2>(seed), place = bits_as<uint2>(offset);
  const auto bits = bits_as<Randomness>(philox(key, {node, kStream, place.x, place.y}));
  return {bits.coin >> (64 - kMassBits), bits.draw};
}

struct Span {
  int begin, end;

  __device__ Span part(int index, int size) const {
    return {min(begin + index * size, end), min(begin + (index + 1) * size, end)};
  }
};

struct SamplingCall : SamplingParams {
  int warp_tokens = 0;    // Each warp of a cluster adds up this many of the row
  int thread_tokens = 0;  // And each thread of its first block this many of the chosen warp's
};

struct Shared {
  ulonglong2 warp_masses[kMaxClusterSize * kMaxWarps];  // In x: blocks send each other 16 bytes
  Mass scan[2][kMaxWarps];
  Mass draw;
  Mass place_in_warp;
  int chosen_warp;
  bool repeats_sibling[kMaxNodes];
  Node nodes[kMaxNodes];
};

// A token that two siblings share must count once, so the later of them is taken out.
__device__ void drop_repeats(Shared& shared, bool is_node) {
  Node* nodes = shared.nodes;
  if (is_node) {
    const Node mine = nodes[threadIdx.x];
    int other = mine.next_sibling;
    while (other != kEnd && nodes[other].token != mine.token) other = nodes[other].next_sibling;
    if (other != kEnd) shared.repeats_sibling[other] = true;
  }
  __syncthreads();
  if (is_node && shared.repeats_sibling[threadIdx.x]) nodes[threadIdx.x].token = -1;
  __syncthreads();
}

// Lays the children's probabilities end to end, and takes the one on which the coin falls.
__device__ int choose_child(const SamplingCall& call, const Node* nodes, const float* probs, Mass coin) {
  const auto bar = static_cast<Mass>(static_cast<double>(coin) * call.threshold_acc);
  Mass mass = 0;
  int chosen = kEnd;
  for (int child = nodes[threadIdx.x].first_child; child != kEnd && chosen == kEnd;) {
    int children[kSiblingsInFlight];
    float loaded[kSiblingsInFlight];
#pragma unroll
    for (int i = 0; i < kSiblingsInFlight; ++i) {
      const int token = child == kEnd ? -1 : nodes[child].token;
      children[i] = token >= 0 ? child : kEnd;
      loaded[i] = token >= 0 ? probs[token] : 0;
      child = child == kEnd ? kEnd : nodes[child].next_sibling;
    }
#pragma unroll
    for (int i = 0; i < kSiblingsInFlight; ++i) {
      mass += mass_of(loaded[i]);
      if (chosen == kEnd && (mass > bar || __saturatef(loaded[i]) >= call.threshold_single))
        chosen = children[i];
    }
  }
  return chosen;
}

// The target's distribution after the path's last node, without that node's rejected children.
struct Residual {
  const float* probs;
  const Node* nodes;
  int first_rejected;

  __device__ Mass rejected_within(Span span) const {
    Mass mass = 0;
    for (int child = first_rejected; child != kEnd; child = nodes[child].next_sibling) {
      const int token = nodes[child].token;
      if (token >= span.begin && token < span.end) mass += mass_of(probs[token]);
    }
    return mass;
  }

  // The mass of every kStep-th token, the rejected ones included.
  template <int kStep, int kLoads>
  __device__ Mass sum(Span span) const {
    Mass mass = 0;
#pragma unroll 1
    for (int first = span.begin; first < span.end; first += kStep * kLoads) {
      float loaded[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        loaded[i] = i * kStep < span.end - first ? (probs + first)[i * kStep] : 0;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) mass += mass_of(loaded[i]);
    }
    return mass;
  }

  __device__ Mass mass_by_warp(Span span) const {
    return sum_lanes(sum<kWarpSize, kLoadsInFlight>({span.begin + lane_id(), span.end})) -
           rejected_within(span);
  }

  __device__ Mass mass_by_thread(Span span) const { return sum<1, 4>(span) - rejected_within(span); }

  // `place` is below the span's mass.
  __device__ int token_at(Span span, Mass place) const {
    int token = span.begin;
    for (; token < span.end - 1; ++token) {
      const Mass mass = mass_of(probs[token]) - rejected_within({token, token + 1});
      if (place < mass) break;
      place -= mass;
    }
    return token;
  }

  // A row that adds up to a little under 1 can reject the only tokens that it allows.
  __device__ int token_if_empty() const {
    for (int child = first_rejected; child != kEnd; child = nodes[child].next_sibling) {
      const int token = nodes[child].token;
      if (token >= 0 && mass_of(probs[token]) > 0) return token;
    }
    return 0;
  }
};

// A thread's part of the line on which all the block's masses lie end to end.
struct Share {
  Mass begin, size, total;

  __device__ Share(Mass mass, Mass* by_warp) : size(mass) {
    const int warp = threadIdx.x / kWarpSize;
    const Mass within_warp = inclusive_sum(mass);
    if (lane_id() == kWarpSize - 1) by_warp[warp] = within_warp;
    __syncthreads();
    const Mass warps = inclusive_sum(lane_id() < warp_count() ? by_warp[lane_id()] : 0);
    begin = from_lane(warps, warp) - by_warp[warp] + within_warp - mass;
    total = from_lane(warps, kWarpSize - 1);
  }

  __device__ bool holds(Mass place) const { return place - begin < size; }
};

// Narrows the draw down to a warp's tokens, then to a thread's, then to one.
__device__ void draw_token(const SamplingCall& call, Shared& shared, const Residual& residual,
                           int32_t& token) {
  const bool has_warp = threadIdx.x < gridDim.y * warp_count();
  const Share of_row(has_warp ? shared.warp_masses[threadIdx.x].x : 0, shared.scan[0]);
  if (of_row.total == 0) {
    if (threadIdx.x == 0) token = residual.token_if_empty();
    return;
  }
  const Mass place = __umul64hi(shared.draw, of_row.total);
  if (of_row.holds(place)) {
    shared.chosen_warp = threadIdx.x;
    shared.place_in_warp = place - of_row.begin;
  }
  __syncthreads();

  const Span span = Span{0, call.vocabulary}
                        .part(shared.chosen_warp, call.warp_tokens)
                        .part(threadIdx.x, call.thread_tokens);
  const Share of_warp(residual.mass_by_thread(span), shared.scan[1]);
  if (of_warp.holds(shared.place_in_warp))
    token = residual.token_at(span, shared.place_in_warp - of_warp.begin);
}

// A cluster to a tree. Each block finds the same path, and adds up a slice of the row at its end.
__global__ void __launch_bounds__(kMaxThreads, kBlocksPerMultiprocessor)
    verify_sampling_kernel(const __grid_constant__ SamplingCall call) {
  Shared& shared = at<Shared>(dynamic_shared());
  Node* nodes = shared.nodes;
  const int tree = blockIdx.x, node = threadIdx.x;
  const bool is_node = node < call.nodes, is_cluster = gridDim.y > 1;
  if (is_cluster) meet_cluster();  // The first block must exist before the others write to it
  wait_for_prior_kernels();
  let_next_kernel_start();

  Randomness random = {};
  if (is_node) {
    const int64_t seed = load_wide_index(call.seeds, tree), offset = load_wide_index(call.offsets, tree);
    Node mine = load_node(call, tree, node);
    if (mine.token >= call.vocabulary) mine.token = -1;
    nodes[node] = mine;
    shared.repeats_sibling[node] = false;
    random = node_randomness(seed, offset, node);
  }
  __syncthreads();
  drop_repeats(shared, is_node);
  if (is_node) {
    const float* probs = &element_at(call.target_probs, tree, node);
    nodes[node].chosen_child = choose_child(call, nodes, probs, random.coin);
  }
  __syncthreads();

  const Path path(nodes, call.depth);
  if (node == path.last) shared.draw = random.draw;
  const Residual residual = {&element_at(call.target_probs, tree, path.last), nodes,
                             path.length < call.depth ? nodes[path.last].first_child : kEnd};
  const int warp = blockIdx.y * warp_count() + warp_id();
  const ulonglong2 mass = {residual.mass_by_warp(Span{0, call.vocabulary}.part(warp, call.warp_tokens)), 0};
  if (is_cluster) {
    if (lane_id() == 0) store_to_block(shared_address(&shared.warp_masses[warp]), 0, bits_as<float4>(mass));
    sync_cluster();
  } else {
    if (lane_id() == 0) shared.warp_masses[warp] = mass;
    __syncthreads();
  }
  if (blockIdx.y > 0) return;

  write_path(call, tree, nodes, path);
  draw_token(call, shared, residual, call.predicts[tree * call.nodes + path.last]);
}

// As many blocks as have a round of loads to do, while all trees still run at once.
int cluster_size(const SamplingParams& params, int threads, const DeviceFacts& device) {
  int size = std::min(kMaxClusterSize, ceil_div(params.vocabulary, threads * kLoadsInFlight));
  while (size > 1 && params.trees > kBlocksPerMultiprocessor * device.clusters[size]) --size;
  return size;
}

}  // namespace

void verify_tree_sampling(const SamplingParams& params, const Gpu& gpu) {
  const int busy_threads = std::max(params.nodes, ceil_div(params.vocabulary, kLoadsInFlight));
  const int threads = std::min(round_up(busy_threads, kWarpSize), kMaxThreads);
  const int blocks = cluster_size(params, threads, gpu.device);
  const int warp_tokens = round_up(ceil_div(params.vocabulary, blocks * threads / kWarpSize), kWarpSize);
  const SamplingCall call = {params, warp_tokens, ceil_div(warp_tokens, threads)};
  launch<verify_sampling_kernel>(gpu, {dim3(params.trees, blocks), threads, sizeof(Shared), blocks}, call);
}

}  // namespace decodeops::speculative
