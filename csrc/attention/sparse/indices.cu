// vertical_slash_indices. A warp makes the two lists of one group of queries, from 32 choices at a time.
#include "attention/sparse/kernels.h"
#include "device/launch.cuh"
#include "device/memory.cuh"
#include "device/warp.cuh"

namespace decodeops::attention::sparse {
namespace {

constexpr int kWarps = 4;
constexpr int kBroken = -1;  // In place of a count

// One head's verticals or slashes.
struct Choices {
  Indices values;
  int count;

  __device__ Choices(const IndexTensor& all, const Indices& counts, int width, int request, int head)
      : values(skip_indices(all.entries, all.offset(request, head))),
        count(counts.data ? load_index(counts, head) : width) {
    if (count > width) count = kBroken;
  }

  // Choice i, and the one before it. Either end repeats, which keeps any order and adds nothing.
  __device__ longlong2 pair(int i) const {
    return {load_wide_index(values, min(i, count - 1)),
            load_wide_index(values, min(max(i - 1, 0), count - 1))};
  }
};

// Slash s passes through the 64 keys before `reach - s`. Slashes descend, so these ranges ascend. A range
// that sticks out of the blocks so far gets one more, which starts with the first key that they lack.
__device__ int list_blocks(const Choices& slashes, int64_t reach, int kv_len, int* offsets) {
  int count = 0, covered = 0;
  bool is_disordered = false;
  for (int first = 0; first < slashes.count; first += kWarpSize) {
    const auto [slash, previous] = slashes.pair(first + lane_id());
    is_disordered |= slash > previous;
    const bool meets_keys = slash >= 0 && slash < reach && reach - slash < kv_len + kBlockKeys;
    const int end = meets_keys ? static_cast<int>(reach - slash) : 0;
    while (covered < kv_len) {
      const uint32_t sticking_out = __ballot_sync(kAllLanes, end > covered);
      if (sticking_out == 0) break;
      const int first_lane = __popc(~sticking_out & (sticking_out - 1));
      const int offset = max(covered, from_lane(end, first_lane) - kBlockKeys);
      if (lane_id() == 0) offsets[count] = offset;
      ++count;
      covered = offset + kBlockKeys;
    }
  }
  return __any_sync(kAllLanes, is_disordered) ? kBroken : count;
}

__device__ bool is_in_a_block(int key, const int* offsets, int blocks) {
  if (blocks == 0) return false;
  int last = 0;  // To start at or before the key, if any does
  for (int span = blocks; span > 1; span -= span / 2) {
    if (offsets[last + span / 2] <= key) last += span / 2;
  }
  return static_cast<unsigned>(key - offsets[last]) < kBlockKeys;
}

// The verticals below `key_limit` that no block holds, once each.
__device__ int list_columns(const Choices& verticals, int key_limit, const int* offsets, int blocks,
                            int* columns) {
  int count = 0;
  bool is_disordered = false;
  for (int i = lane_id(); i - lane_id() < verticals.count; i += kWarpSize) {
    const auto [vertical, previous] = verticals.pair(i);
    is_disordered |= vertical < previous;
    const bool is_column = (i == 0 || vertical > previous) && vertical >= 0 && vertical < key_limit &&
                           !is_in_a_block(static_cast<int>(vertical), offsets, blocks);
    const uint32_t keepers = __ballot_sync(kAllLanes, is_column);
    if (is_column) columns[count + __popc(keepers & ((1u << lane_id()) - 1))] = static_cast<int>(vertical);
    count += __popc(keepers);
  }
  return __any_sync(kAllLanes, is_disordered) ? kBroken : count;
}

__device__ void pad_with_zeros(int* list, int count, int width) {
  for (int i = max(count, 0) + lane_id(); i < width; i += kWarpSize) list[i] = 0;
}

__global__ void __launch_bounds__(kWarps* kWarpSize)
    indices_kernel(const __grid_constant__ IndicesParams params) {
  wait_for_prior_kernels();
  let_next_kernel_start();
  const int group = blockIdx.x * kWarps + warp_id(), head = blockIdx.y, request = blockIdx.z;
  if (group >= params.groups) return;
  const int64_t row = (int64_t{request} * params.heads + head) * params.groups + group;
  int* const offsets = params.block_offset + row * params.slash_width;
  int* const columns = params.column_index + row * params.vertical_width;

  const int q_len = load_index(params.q_lens, request), kv_len = load_index(params.kv_lens, request);
  const Choices verticals(params.verticals, params.vertical_counts, params.vertical_width, request, head);
  const Choices slashes(params.slashes, params.slash_counts, params.slash_width, request, head);

  int block_count = 0, column_count = 0;
  if (q_len < 0 || q_len > params.max_q_len || kv_len < 0 || kv_len > kMaxLength || verticals.count < 0 ||
      slashes.count < 0) {
    block_count = column_count = kBroken;
  } else if (group * kGroupQueries < q_len) {
    const int64_t reach = int64_t{kv_len} - (params.causal ? q_len : 0) + (group + 1) * kGroupQueries;
    const int key_limit = static_cast<int>(min(reach, int64_t{kv_len}));
    block_count = list_blocks(slashes, reach, kv_len, offsets);
    __syncwarp();
    column_count =
        block_count < 0 ? kBroken : list_columns(verticals, key_limit, offsets, block_count, columns);
    if (column_count < 0) block_count = kBroken;
    __syncwarp();
  }

  pad_with_zeros(offsets, block_count, params.slash_width);
  pad_with_zeros(columns, column_count, params.vertical_width);
  if (lane_id() == 0) params.block_count[row] = block_count, params.column_count[row] = column_count;
}

}  // namespace

void vertical_slash_indices(const IndicesParams& params, const Gpu& gpu) {
  const dim3 grid(ceil_div(params.groups, kWarps), params.heads, params.requests);
  launch<indices_kernel>(gpu, {grid, kWarps * kWarpSize}, params);
}

}  // namespace decodeops::attention::sparse
