// build_tree: the links, positions and attention mask of the drafts that a beam search kept.
#include <algorithm>

#include "device/launch.cuh"
#include "device/warp.cuh"
#include "speculative/index_rows.cuh"

namespace decodeops::speculative {
namespace {

constexpr int kNone = -1;
constexpr int kFillThreads = 512;
constexpr int kLoadsInFlight = 4;

struct BuildCall : BuildParams {
  Divisor by_topk, by_mask_columns;
  int words = 0;  // In a set of nodes
};

// The prefixes are most of a full mask, and every node sees them.
__global__ void __launch_bounds__(kFillThreads) fill_mask_kernel(const __grid_constant__ BuildCall call) {
  constexpr uint32_t kTrue = 0x01010101;
  const int64_t thread = blockIdx.x * kFillThreads + threadIdx.x, vectors = call.mask_bytes / 16;
  wait_for_prior_kernels();
  let_next_kernel_start();
#pragma unroll 1
  for (int64_t i = thread; i < vectors; i += gridDim.x * kFillThreads) {
    reinterpret_cast<uint4*>(call.mask)[i] = {kTrue, kTrue, kTrue, kTrue};
  }
  if (thread < call.mask_bytes % 16) call.mask[16 * vectors + thread] = 1;
}

__device__ int64_t sum_of_earlier_lengths(const Indices& seq_lens, int tree) {
  int64_t sum = 0;
#pragma unroll 1
  for (int first = lane_id(); first < tree; first += kLoadsInFlight * kWarpSize) {
    PendingIndex lengths[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * kWarpSize < tree) lengths[i].fetch(seq_lens, first + i * kWarpSize);
    }
#pragma unroll
    for (const PendingIndex& length : lengths) sum += max(length.get(), 0);
  }
  return sum_lanes(sum);
}

// The drafts of group 0 hang from the root, and those of group g from the draft that parent_list[g] names.
// A parent must come before its child, which rules out cycles.
__device__ int find_parent(const BuildCall& call, int tree, int node, const int* drafts) {
  if (drafts[node] < 0) return kNone;
  const int group = call.by_topk.divide(drafts[node]);
  if (group == 0) return 0;
  const int wanted = group < call.groups ? fetch_cell(call.parent_list, tree, group).get() : kNone;
  int parent = kNone;
#pragma unroll 8
  for (int other = call.nodes - 1; other > 0; --other) parent = drafts[other] == wanted ? other : parent;
  return wanted >= 0 && parent < node ? parent : kNone;
}

// Returns the node's depth. Every node sees the root, even if its parent is missing.
__device__ int mark_ancestors(int node, const int* parents, uint32_t* seen, int words) {
#pragma unroll 1
  for (int word = 0; word < words; ++word) seen[word] = word == 0;
  int depth = 0;
  for (; node > 0; node = parents[node], ++depth) seen[node >> 5] |= 1u << (node & 31);
  return depth;
}

// A block to a tree, and a thread to a node. Any further threads only help to write the mask.
template <bool kFull>
__global__ void __launch_bounds__(kMaxNodes) build_tree_kernel(const __grid_constant__ BuildCall call) {
  const int tree = blockIdx.x, node = threadIdx.x, nodes = call.nodes;
  int* drafts = reinterpret_cast<int*>(dynamic_shared());
  int* parents = drafts + nodes;
  auto* seen = reinterpret_cast<uint32_t*>(parents + nodes);  // [nodes, words]
  warm_parameters(call);
  if (!kFull) wait_for_prior_kernels();  // Else the fill has waited
  let_next_kernel_start();

  const bool is_node = node < nodes, is_draft = is_node && node > 0;
  const PendingIndex draft = is_draft ? fetch_cell(call.selected_index, tree, node - 1) : PendingIndex();
  const PendingIndex pending_length = fetch_index(call.seq_lens, tree);
  const int64_t earlier_lengths = kFull ? sum_of_earlier_lengths(call.seq_lens, tree) : 0;
  const int64_t length = max(pending_length.get(), 0);
  if (is_node) drafts[node] = draft.get();
  __syncthreads();

  const int parent = is_draft ? find_parent(call, tree, node, drafts) : kNone;
  if (is_node) parents[node] = parent;
  __syncthreads();

  if (is_node) {
    int child = kNone, sibling = kNone;
#pragma unroll 8
    for (int other = nodes - 1; other > 0; --other) {
      child = parents[other] == node ? other : child;
      sibling = parents[other] == parent && other > node ? other : sibling;
    }
    const int index = tree * nodes + node;
    call.retrieve_index[index] = index;
    call.next_token[index] = child;
    call.next_sibling[index] = parent == kNone ? kNone : sibling;
    call.positions[index] = length + mark_ancestors(node, parents, seen + node * call.words, call.words);
  }
  __syncthreads();

  if (kFull) wait_for_prior_kernels();
  const int64_t prefix = kFull ? length : 0, first_row = (earlier_lengths + tree * call.mask_columns) * nodes;
  const bool is_packed = !kFull && call.layout == MaskLayout::packed;
#pragma unroll 1
  for (int cell = threadIdx.x; cell < nodes * call.mask_columns; cell += blockDim.x) {
    const int row = call.by_mask_columns.divide(cell), column = cell - row * call.mask_columns;
    const int bit = is_packed ? 8 * column : column;
    const uint32_t bits = seen[row * call.words + (bit >> 5)] >> (bit & 31);
    const int64_t place = first_row + (row + 1) * prefix + cell;
    if (place < call.mask_bytes) call.mask[place] = static_cast<uint8_t>(is_packed ? bits : bits & 1);
  }
}

}  // namespace

void build_tree(const BuildParams& params, const Gpu& gpu) {
  const int bits = params.layout == MaskLayout::packed ? 8 * params.mask_columns : params.nodes;
  // An odd number of words keeps neighbouring nodes' sets in different banks.
  const BuildCall call = {params, Divisor(params.top_k), Divisor(params.mask_columns),
                          ceil_div(bits, 32) | 1};
  const int threads = std::min(round_up(params.nodes * params.mask_columns, kWarpSize), kMaxNodes);
  const LaunchShape shape = {dim3(params.trees), threads, params.nodes * (2 + call.words) * 4};
  if (params.layout != MaskLayout::full) return launch<build_tree_kernel<false>>(gpu, shape, call);

  // Half of a multiprocessor's threads at most, so that the trees can be built meanwhile.
  const int64_t blocks = std::min<int64_t>(ceil_div<int64_t>(params.mask_bytes, 16 * kFillThreads),
                                           2 * gpu.device.multiprocessors);
  launch<fill_mask_kernel>(gpu, {dim3(static_cast<uint32_t>(blocks)), kFillThreads}, call);
  if (params.trees > 0) launch<build_tree_kernel<true>>(gpu, shape, call);
}

}  // namespace decodeops::speculative
