// find_candidate_draft: what followed the last time that a row's newest tokens occurred.
#include <algorithm>
#include <climits>

#include "device/block.cuh"
#include "device/launch.cuh"
#include "device/memory.cuh"
#include "speculative/kernels.h"

namespace decodeops::speculative {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kLoadsInFlight = 4;
constexpr int kNoMatch = -1;

// The last index of the latest earlier occurrence, among this thread's share of the places. One comparison
// rules out nearly every place, and leaves its neighbours in L1 for the rest.
template <class Token>
__device__ int latest_match(const Token* tokens, int length, int ngram) {
  const int newest = length - 1, threads = blockDim.x;
  const Token wanted = tokens[newest];
  for (int first = newest - 1 - threadIdx.x; first >= ngram - 1; first -= kLoadsInFlight * threads) {
    Token loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) loaded[i] = tokens[max(first - i * threads, 0)];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int place = first - i * threads;
      if (place < ngram - 1 || loaded[i] != wanted) continue;
      int matched = 1;
      while (matched < ngram && tokens[place - matched] == tokens[newest - matched]) ++matched;
      if (matched == ngram) return place;
    }
  }
  return kNoMatch;
}

// A block to a row.
template <class Token>
__global__ void __launch_bounds__(kMaxThreads) draft_kernel(const __grid_constant__ DraftParams p) {
  const Token* tokens = static_cast<const Token*>(p.history.indices.data) + blockIdx.x * p.history.stride;
  int32_t* draft = p.drafts + int64_t{blockIdx.x} * p.max_draft;
  wait_for_prior_kernels();
  let_next_kernel_start();

  const int length = load_index(p.seq_lens, blockIdx.x);
  int match = length > p.ngram && length <= p.max_length ? latest_match(tokens, length, p.ngram) : kNoMatch;
  match = reduce_block(match, kNoMatch, dynamic_shared(), [](int x) { return max_lanes(x); });

  const int followers = match == kNoMatch ? 0 : length - 1 - match;
  for (int i = threadIdx.x; i < p.max_draft; i += blockDim.x) {
    const int64_t token = i < followers ? tokens[match + 1 + i] : -1;
    draft[i] = token >= 0 && token <= INT_MAX ? static_cast<int32_t>(token) : -1;
  }
}

}  // namespace

void find_candidate_draft(const DraftParams& params, const Gpu& gpu) {
  const int threads = round_up(ceil_div(params.max_length, kLoadsInFlight), kWarpSize);
  const LaunchShape shape = {dim3(params.rows), std::clamp(threads, kWarpSize, kMaxThreads),
                             kWarpSize * sizeof(int)};
  if (params.history.indices.is_64_bit) return launch<draft_kernel<int64_t>>(gpu, shape, params);
  launch<draft_kernel<int32_t>>(gpu, shape, params);
}

}  // namespace decodeops::speculative
