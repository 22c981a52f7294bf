// Decode attention's launcher: the choice of a mainloop, and the host's part of the schedule.
#include <algorithm>

#include "attention/schedule.cuh"
#include "core/error.h"

namespace decodeops::attention {
namespace {

// With many heads, one wave of blocks can leave nearly half of the multiprocessors idle.
int most_workers(int blocks_per_worker, int multiprocessors) {
  for (int waves = 1;; ++waves) {
    const int workers = waves * multiprocessors / blocks_per_worker;
    if (5 * workers * blocks_per_worker >= 4 * waves * multiprocessors) return std::min(workers, kMaxWorkers);
  }
}

// A few workers fewer are as fast. If that lets them take whole requests of a batch of equal lengths, or
// equal parts of one request each, there is less to merge. A 33rd or 65th part would double its work.
int count_workers(const DecodeCall& call, int most) {
  const int requests = std::max(call.requests, 1), parts = most / requests;
  const int even =
      parts == 0 ? requests / ceil_div(requests, most) : (parts > 32 ? parts / 8 * 8 : parts) * requests;
  return 16 * even >= 15 * most && (requests % even == 0 || even % requests == 0) ? even : most;
}

bool has_aligned_pairs(const DecodeCall& call, Rows<3> cache) {
  const Rows<3> pairs = {cache.data, {cache.stride[0], cache.stride[1], 2 * cache.stride[2]}, cache.dtype};
  return call.kv_heads % 2 == 0 && cache.stride[2] == call.head_size && is_aligned(pairs);
}

}  // namespace

bool multiplies_fp8(const DecodeParams& params, const DeviceFacts& device) {
  return device.has_wgmma && (params.is_latent || params.head_size <= 128) && params.head_size % 16 == 0;
}

int plan_pieces(DecodeCall& call, int block_rows) {
  // Blocks that share a piece read the same keys at the same time, and so meet in L2. But in a ragged batch
  // some of them would often have no rows.
  constexpr int kMaxRowGroups = 8;
  const bool is_even = 4 * int64_t{call.tokens} >= 3 * int64_t{call.requests} * call.max_q_len;
  const bool stays_whole = is_even && call.query_rows() <= kMaxRowGroups * block_rows;
  const int row_groups = ceil_div(stays_whole ? int(call.query_rows()) : call.group.value, block_rows);
  call.piece_tokens = Divisor(std::min(call.max_q_len, row_groups * block_rows / call.group.value));
  return row_groups;
}

void plan_splits(DecodeCall& call, int blocks_per_worker, const Gpu& gpu) {
  call.workers = Divisor(count_workers(call, most_workers(blocks_per_worker, gpu.device.multiprocessors)));
  const int64_t tiles = ceil_div<int64_t>(call.longest_request(), kTileKeys);
  if (call.has_pieces()) {  // The line's length must fit an int
    const int64_t pieces = call.requests + call.tokens / call.piece_tokens.value;
    while (pieces * (tiles >> call.grain_log2) > 1 << 30) ++call.grain_log2;
  }

  int64_t places = call.workers.value > 1 ? 2 * call.workers.value * call.piece_tokens.value : 0;
  if (call.batch_invariant) {
    call.fixed_splits = std::clamp(gpu.device.multiprocessors / call.kv_heads, 1, kMaxFixedSplits);
    const int64_t parts = std::min<int64_t>(ceil_div<int64_t>(tiles, kChunkTiles), call.fixed_splits);
    places = parts > 1 ? parts * call.tokens : 0;
  }
  const int64_t rows = places * call.q_heads;
  if (rows > INT32_MAX)
    fail("decodeops: this batch has too many partial results for batch_invariant attention");
  if (rows == 0) return;
  // Blocks take more rows over a wider table. Room for the most keeps the scratch from growing with it.
  const int64_t block_rows = std::min<int64_t>(call.query_rows(), call.is_latent ? 64 : 192);
  const int64_t room =
      call.batch_invariant ? rows : std::max(rows, 2 * gpu.device.multiprocessors * block_rows);
  const int64_t slots = call.batch_invariant ? 0 : 2 * gpu.device.multiprocessors;
  call.partial_values = static_cast<float*>(
      gpu.scratch(room * (call.head_size * sizeof(float) + sizeof(Softmax)) + slots * sizeof(SplitRequest)));
  call.partial_softmax = reinterpret_cast<Softmax*>(call.partial_values + rows * call.head_size);
  if (slots > 0) call.split_requests = reinterpret_cast<SplitRequest*>(call.partial_softmax + rows);
}

DecodeCall make_call(const DecodeParams& params) {
  DecodeCall call;
  static_cast<DecodeParams&>(call) = params;
  call.max_q_len = std::min(params.max_q_len, params.tokens);
  const PageTable& table = params.table;
  call.first_entries = table.pages.data ? table.indptr : table.starts;
  call.padding_mask = table.pages.data ? 0 : ~0u;
  call.page_size = Divisor(std::max(1, params.table.page_size));
  call.heads = Divisor(params.q_heads);
  call.group = Divisor(params.q_heads / params.kv_heads);
  call.max_length =
      static_cast<int>(std::min<int64_t>(kMaxLength, kMaxLengthTimesRequests / std::max(1, params.requests)));
  call.cache_is_aligned = is_aligned(params.k) && is_aligned(params.v) && params.head_size % 16 == 0;
  return call;
}

void decode(const DecodeParams& params, const Gpu& gpu) {
  DecodeCall call = make_call(params);
  if (call.sparse_page_size > 0) return launch_sparse_latent(call, gpu);
  if (is_fp8(call.q.dtype)) return launch_many_rows<e4m3, true>(call, gpu);
  const bool needs_widener = is_fp8(call.k.dtype) && (call.head_size <= 64 || call.head_size > 128);
  const bool has_many = call.query_rows() > (gpu.device.has_wgmma && !needs_widener ? 8 : 16);
  // The mainloops round differently, so under batch_invariant the rows must not choose.
  const bool many = call.is_latent || (call.head_size <= 256 && (has_many || call.batch_invariant));
  // Copies of 8 bytes are slow. Where pairs of heads are aligned, both take the 16 bytes that they share.
  if (!many && is_fp8(call.k.dtype) && has_aligned_pairs(call, call.k) && has_aligned_pairs(call, call.v))
    call.cache_is_aligned = true, call.overhang = call.head_size % 16;
  switch (call.k.dtype) {
    case DType::f16: return (many ? launch_many_rows<half, false> : launch_few_rows<half>)(call, gpu);
    case DType::bf16:
      return (many ? launch_many_rows<bfloat16, false> : launch_few_rows<bfloat16>)(call, gpu);
    case DType::e4m3: return (many ? launch_many_rows<e4m3, false> : launch_few_rows<e4m3>)(call, gpu);
    case DType::e5m2: return (many ? launch_many_rows<e5m2, false> : launch_few_rows<e5m2>)(call, gpu);
    default: return launch_few_rows<float>(call, gpu);
  }
}

}  // namespace decodeops::attention
