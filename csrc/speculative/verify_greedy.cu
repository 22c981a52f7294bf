// verify_tree_greedy: the path along which the drafts are the target's own tokens.
#include "device/launch.cuh"
#include "device/warp.cuh"
#include "speculative/tree.cuh"

namespace decodeops::speculative {
namespace {

// A block to a tree.
__global__ void __launch_bounds__(kMaxNodes) verify_greedy_kernel(const __grid_constant__ GreedyParams p) {
  const int tree = blockIdx.x, node = threadIdx.x;
  Node* nodes = reinterpret_cast<Node*>(dynamic_shared());
  warm_parameters(p);
  wait_for_prior_kernels();
  let_next_kernel_start();

  int target = -1;
  if (node < p.nodes) {
    const PendingIndex pending_target = fetch_cell(p.target_tokens, tree, node);
    nodes[node] = load_node(p, tree, node);
    target = pending_target.get();
  }
  __syncthreads();

  if (target >= 0) {
    int child = nodes[node].first_child;
    while (child != kEnd && nodes[child].token != target) child = nodes[child].next_sibling;
    nodes[node].chosen_child = child;
  }
  __syncthreads();

  const Path path(nodes, p.depth);
  write_path(p, tree, nodes, path);
  if (node == path.last) p.predicts[tree * p.nodes + node] = max(target, 0);
}

}  // namespace

void verify_tree_greedy(const GreedyParams& params, const Gpu& gpu) {
  const int shared_bytes = params.nodes * sizeof(Node);
  launch<verify_greedy_kernel>(gpu, {dim3(params.trees), round_up(params.nodes, kWarpSize), shared_bytes},
                               params);
}

}  // namespace decodeops::speculative
