// sparse_attention, on the many-rows mainloop. A block takes one head of one group of queries through its
// lists. Groups share no lists, so a tile serves only 64 queries, and its trip from L2 costs more than its
// products. With two blocks to a multiprocessor, one goes on loading while the other starts or finishes.
#include <algorithm>

#include "attention/many_rows/consumer.cuh"
#include "attention/many_rows/producer.cuh"
#include "attention/result.cuh"
#include "attention/sparse/kernels.h"
#include "device/launch.cuh"

namespace decodeops::attention::sparse {
namespace {

constexpr int kThreads = 2 * kWarpgroupThreads;
constexpr int kKeyStages = 4;
static_assert(kGroupQueries == kWarpgroupRows);

struct SparseCall : AttentionParams {
  MainloopLayout layout;
};

// A request's tokens in q, or in k and v.
struct TokenRange {
  int begin = 0, length;
  bool is_valid = true;

  __device__ TokenRange(const Indices& indptr, int request, int tokens, int max_length) : length(tokens) {
    if (!indptr.data) return;
    const PendingIndex first = fetch_index(indptr, request), last = fetch_index(indptr, request + 1);
    const int end = last.get();
    begin = first.get();
    is_valid = 0 <= begin && begin <= end && end <= tokens && end - begin <= max_length;
    length = is_valid ? end - begin : 0;
  }
};

// What a row of a tile holds in place of a token. As unsigned numbers, both lie above any limit.
constexpr int kNoToken = -1;
constexpr int kBadToken = -2;  // Turns the group's results into NaN

// The mainloop's tiles follow it.
template <class Shape>
struct alignas(1024) Shared {
  MainloopShared<Shape> mainloop;
  PipelineBarriers<kKeyStages> listed;
  alignas(8) int keys[kKeyStages][kBlockKeys];  // Which the rows of a tile hold
};

template <class Shape>
class SparseBlock {
 public:
  __device__ SparseBlock(const SparseCall& call, Shared<Shape>& shared) : call_(call), shared_(shared) {}

  __device__ int rows() const { return queries_.length - group_ * kGroupQueries; }

  __device__ void produce(int warp) {
    Producer<Shape> producer(context_, warp, call_.head_size, true, false);
    const auto address = [&](const Rows<3>& rows, int token, int head) {
      return reinterpret_cast<uintptr_t>(typed_row_at<DType::f16>(rows, request_, token, head));
    };
    producer.load_queries(
        [&](int row) { return RowPair{0, row < rows() ? address(call_.q, first_token() + row, head_) : 0}; });
    const int row = producer.lane_key(warp), kv_head = head_ / (call_.q_heads / call_.kv_heads);
    const int tiles = count_tiles();
    // No query of the group sees a key from here on.
    const int key_limit = call_.causal ? min(keys_.length, first_position() + kGroupQueries) : keys_.length;
    const Indices offsets = own(call_.blocks.entries), columns = own(call_.columns.entries);
    const auto column = [&](int tile) { return (tile - blocks_) * kBlockKeys + row; };
    PendingIndex entry;  // It is fetched a tile ahead
    const auto fetch = [&](int tile) {
      entry = {};
      if (tile < blocks_) entry.fetch(offsets, tile);
      if (tile >= blocks_ && column(tile) < columns_) entry.fetch(columns, column(tile));
    };
    fetch(0);
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      int key =
          uint32_t(entry.get()) < uint32_t(keys_.length) ? entry.get() + (tile < blocks_) * row : kBadToken;
      if (column(tile) >= columns_ || key >= max(key_limit, 0)) key = kNoToken;
      const int token = keys_.begin + key;
      fetch(tile + 1);
      listed_.produce([&](int stage, Barrier& full) {
        if (lane_id() % 8 < 4) shared_.keys[stage][row] = key, full.arrive();
      });
      producer.load_tile(
          key < 0 ? RowPair{} : RowPair{address(call_.k, token, kv_head), address(call_.v, token, kv_head)},
          tile == 0, tile + 1 == tiles);
    }
    producer.finish();
  }

  __device__ void consume(int warp) {
    Consumer<Shape> consumer(context_, warp);
    const PendingFloat slope(call_.alibi_slopes, head_, request_ * call_.alibi_request_stride);
    tiles_left_ = count_tiles();
    if (consumer.owns_row()) {
      RowRules& rules = shared_.mainloop.rules[consumer.own_row()];
      rules.scale = call_.sm_scale * kLog2E, rules.slope = slope.get(call_.alibi_slopes, 0) * kLog2E;
      rules.position = first_position() + consumer.own_row();
      rules.see(0, call_.causal ? rules.position + 1 : kMaxLength);
    }
    __syncwarp();
    seen_by_all_ = shared_.mainloop.rules[consumer.first_row()].key_count;

    typename Consumer<Shape>::Result result;
    consumer.attend(*this, result);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = first_token() + consumer.row(i);
      const bool exists = consumer.row(i) < rows();
      Softmax& softmax = result.softmax[i];
      if (is_broken_) softmax.sum = NAN;
      const float factor = softmax.close(1, -INFINITY);
      if (exists && call_.lse.data && quad_lane() == 0)
        element_at(call_.lse, request_, token, head_) = softmax.log_sum(call_.lse_base2);
      char* const row = exists ? row_at(call_.out, request_, token, head_) : nullptr;
      store_row<typename Shape::Operand>(result.out, i, {row, factor}, call_.head_size);
    }
  }

  // The tiles, as the mainloop sees them.
  __device__ bool is_last() const { return tiles_left_ == 1; }
  __device__ void next() { --tiles_left_; }

  template <class Scores, class RowOf, class OffsetOf>
  __device__ void to_logits(Scores& scores, RowOf row_of, int lane_key, OffsetOf offset_of) {
    listed_.wait_until_full();
    const int* keys = shared_.keys[listed_.stage()];
    const uint2 pair = at<uint2>(keys + 2 * lane_id());
    const bool is_plain = !__any_sync(kAllLanes, max(pair.x, pair.y) >= seen_by_all_);
    if (!is_plain) is_broken_ |= __any_sync(kAllLanes, int(pair.x) == kBadToken || int(pair.y) == kBadToken);
    Logits{call_.soft_cap * kLog2E, call_.alibi_slopes.data != nullptr}(
        scores, is_plain, row_of, 0, [&](int i) { return keys[lane_key + offset_of(i)]; });
    listed_.release_by_lanes();
  }

 private:
  __device__ int first_token() const { return queries_.begin + group_ * kGroupQueries; }
  __device__ int first_position() const { return keys_.length - rows(); }

  __device__ Indices own(const IndexTensor& all) const {
    return skip_indices(all.entries, all.offset(request_, head_, group_));
  }

  // There is a tile for each block, and then the columns come 64 at a time. Even empty lists have one tile.
  __device__ int count_tiles() {
    const uint32_t blocks = load_index(own(call_.blocks.counts), 0),
                   columns = load_index(own(call_.columns.counts), 0);
    is_broken_ =
        !keys_.is_valid || blocks > uint32_t(call_.blocks.width) || columns > uint32_t(call_.columns.width);
    // The shuffles tell the compiler that the loop over tiles can use uniform registers.
    blocks_ = from_lane(is_broken_ ? 0 : blocks, 0), columns_ = from_lane(is_broken_ ? 0 : columns, 0);
    return max(1, blocks_ + ceil_div(columns_, kBlockKeys));
  }

  const SparseCall& call_;
  Shared<Shape>& shared_;
  const MainloopContext<Shape> context_ = {call_.layout, shared_.mainloop, shared_address(&shared_ + 1)};
  Pipeline<kKeyStages> listed_ = {shared_.listed, kKeyStages};
  const int group_ = call_.groups - 1 - blockIdx.x;  // Late groups have the most keys, so they go first
  const int head_ = blockIdx.y, request_ = blockIdx.z;
  const TokenRange queries_ = {call_.q_indptr, request_, call_.q_tokens, call_.groups * kGroupQueries};
  const TokenRange keys_ = {call_.kv_indptr, request_, call_.kv_tokens, kMaxLength};
  int blocks_ = 0, columns_ = 0, tiles_left_ = 0;
  uint32_t seen_by_all_ = 0;  // The warp's queries see every key below it
  bool is_broken_ = false;
};

constexpr int kRegistersAtLaunch = kIsHopper ? 128 : 255;

template <class Shape>
__global__ void __maxnreg__(kRegistersAtLaunch) attention_kernel(const __grid_constant__ SparseCall call) {
  auto& shared = at<Shared<Shape>>(shared_pointer(from_lane(shared_address(dynamic_shared()), 0)));
  const int warp = warp_id();
  if (warp < 4) shared.mainloop.init(call.layout, warp);
  shared.listed.init(kKeyStages, kBlockKeys, kWarpgroupThreads, warp);
  __syncthreads();
  wait_for_prior_kernels();
  let_next_kernel_start();
  SparseBlock<Shape> block(call, shared);
  if (block.rows() <= 0) return;
  if (warp < 4) {
    change_registers<kRegistersAtLaunch, 64>();
    block.produce(warp);
  } else {
    change_registers<kRegistersAtLaunch, 192>();
    block.consume(warp - 4);
  }
}

// Runs first, with a warp for each head and share of the tokens.
__global__ void unowned_kernel(const __grid_constant__ DecodeCall call) {
  wait_for_prior_kernels();
  let_next_kernel_start();
  write_unowned_tokens(call, {int(blockIdx.x), 0, int(blockIdx.y)}, Owner::bad);
}

void launch_unowned(const AttentionParams& p, const Gpu& gpu) {
  DecodeCall call;
  call.q_indptr = p.q_indptr, call.requests = p.requests;
  call.tokens = p.q_tokens, call.max_q_len = p.groups * kGroupQueries, call.head_size = p.head_size;
  call.out = {p.out.data, {p.out.stride[1], p.out.stride[2]}, p.out.dtype};
  call.lse = {p.lse.data, {p.lse.stride[1], p.lse.stride[2]}};
  call.group = Divisor(1), call.workers = Divisor(ceil_div(16 * gpu.device.multiprocessors, p.q_heads));
  launch<unowned_kernel>(gpu, {dim3(p.q_heads, call.workers.value), kWarpSize}, call);
}

template <class T, int kHeadSize>
void launch_attention(const AttentionParams& params, const Gpu& gpu) {
  using Shape = TileShape<T, kHeadSize, kBlockKeys>;
  SparseCall call = {params, {kGroupQueries, 1, 1}};
  const int room =
      (gpu.device.max_shared_bytes - 1024) / (gpu.device.has_wgmma ? 2 : 1) - int{sizeof(Shared<Shape>)};
  call.layout.stages =
      std::min(2 * kKeyStages, (room - call.layout.tile_bytes<Shape>()) / Shape::kStageBytes);
  const int shared_bytes = sizeof(Shared<Shape>) + call.layout.tile_bytes<Shape>();
  launch<attention_kernel<Shape>>(
      gpu, {dim3(params.groups, params.q_heads, params.requests), kThreads, shared_bytes}, call);
}

}  // namespace

void sparse_attention(const AttentionParams& params, const Gpu& gpu) {
  if (params.q_indptr.data) launch_unowned(params, gpu);
  if (params.requests == 0 || params.groups == 0) return;
  const auto launch_as = [&](auto element) {
    params.head_size <= 64 ? launch_attention<decltype(element), 64>(params, gpu)
                           : launch_attention<decltype(element), kMaxHeadSize>(params, gpu);
  };
  params.q.dtype == DType::f16 ? launch_as(half()) : launch_as(bfloat16());
}

}  // namespace decodeops::attention::sparse
