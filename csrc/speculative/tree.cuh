// What the two verifiers share. Each link that a walk follows in global memory costs a trip to L2. So a block
// loads a tree at once, every node chooses its child at once, and only then is the path followed.
#pragma once

#include "speculative/index_rows.cuh"

namespace decodeops::speculative {

constexpr int kEnd = 0;  // No link leads to the root

// As it lies in shared memory. Thread i owns node i.
struct alignas(16) Node {
  int token;  // Negative if it cannot be accepted
  int first_child;
  int next_sibling;
  int chosen_child;
};

// A link counts only if it leads to a later node, so every walk ends.
__device__ inline Node load_node(const VerifyParams& p, int tree, int node) {
  const PendingIndex token = fetch_cell(p.candidates, tree, node);
  const PendingIndex child = fetch_cell(p.next_token, tree, node);
  const PendingIndex sibling = fetch_cell(p.next_sibling, tree, node);
  const auto checked = [&](int link) { return link > node && link < p.nodes ? link : kEnd; };
  return {token.get(), checked(child.get()), checked(sibling.get()), kEnd};
}

// The chosen children from the root on, as one thread needs to know them.
struct Path {
  int length = 0;     // Without the root
  int last = 0;       // The node at its end
  int own_step = -1;  // Where this thread's node is on it, if at all

  __device__ Path(const Node* nodes, int depth) {
    for (;; last = nodes[last].chosen_child, ++length) {
      if (last == static_cast<int>(threadIdx.x)) own_step = length;
      if (length == depth || nodes[last].chosen_child == kEnd) break;
    }
  }
};

// Writes all of a tree's results but the token that follows the path's last node.
__device__ inline void write_path(const VerifyParams& p, int tree, const Node* nodes, const Path& path) {
  const int node = threadIdx.x, index = tree * p.nodes + node;
  int32_t* steps = p.accept_index + tree * (p.depth + 1);
  if (node == 0) p.accept_count[tree] = path.length;
  if (path.own_step >= 0) steps[path.own_step] = index;
#pragma unroll 1
  for (int step = path.length + 1 + threadIdx.x; step <= p.depth; step += blockDim.x) steps[step] = -1;
  if (node < p.nodes && node != path.last) {
    p.predicts[index] = path.own_step >= 0 ? nodes[nodes[node].chosen_child].token : 0;
  }
}

}  // namespace decodeops::speculative
