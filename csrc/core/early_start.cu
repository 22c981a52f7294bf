// Looks at the end of the graph that a stream is capturing.
#include <cuda_runtime.h>

#include "core/early_start.h"

#if CUDART_VERSION < 13000  // The forms that give the edges' types
#define cudaStreamGetCaptureInfo cudaStreamGetCaptureInfo_v3
#define cudaGraphNodeGetDependencies cudaGraphNodeGetDependencies_v2
#endif

namespace decodeops {
namespace {

thread_local cudaGraphNode_t our_last_node = nullptr;

// Null unless the stream is being captured, and its next kernel will follow just one node.
cudaGraphNode_t last_node(void* stream) {
  if (!stream) return nullptr;  // The default stream cannot be captured
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  const cudaGraphNode_t* nodes = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  size_t count = 0;
  if (cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(stream), &status, nullptr, nullptr, &nodes, &edges,
                               &count)) {
    cudaGetLastError();  // The launch will report whatever is wrong with the stream
    return nullptr;
  }
  return status == cudaStreamCaptureStatusActive && count == 1 ? nodes[0] : nullptr;
}

// A graph's first node cannot show it, and gets the benefit of the doubt.
bool starts_early(cudaGraphNode_t node) {
  cudaGraphNode_t before = nullptr;
  cudaGraphEdgeData edge = {};
  size_t count = 1;
  if (cudaGraphNodeGetDependencies(node, &before, &edge, &count)) cudaGetLastError();
  return count == 0 || edge.type == cudaGraphDependencyTypeProgrammatic;
}

}  // namespace

// A kernel that starts early itself, ours or another library's, is taken to let the next one do so too.
bool should_start_early(void* stream) {
  const cudaGraphNode_t node = last_node(stream);
  return !node || node == our_last_node || starts_early(node);
}

void note_ordinary_launch(void* stream) { our_last_node = last_node(stream); }

}  // namespace decodeops
