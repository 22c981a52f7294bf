// The mma.sync mainloop, for up to 8 rows of x, where memory sets the time. docs/gemv-kernel.md has a
// drawing.
//
// x stays whole in shared memory. Each streaming warp takes its own share of a tile's weights past it, and
// waits for no other until they hand their sums over. A product lasts only microseconds, so the instructions
// before the first load and after the last count too. Hence the epilogue has warps of its own, which get
// ready meanwhile.
#pragma once

#include "gemv/epilogue.cuh"
#include "gemv/few_rows/stream.cuh"
#include "gemv/few_rows/x.cuh"

namespace decodeops::gemv {

// A block's share of the product, and its shared memory.
struct FewRowsBlock {
  const FewRowsCall& call;
  SharedAddress shared;
  int tile;
  int slice;  // A matrix, a pair, or a token whose choices are to be added up

  __device__ int pair(int group) const { return slice * call.groups + group; }
  __device__ SharedAddress ring(uint32_t warp) const { return shared + warp * call.ring_bytes; }

  // With experts its matrix is not yet known.
  __device__ WorkItem item(int group) const {
    const int first_row = tile * call.tile_rows, matrix = call.has(kExperts) ? 0 : slice;
    const int first_column = call.has(kExperts) ? call.pairs_per_x_row.divide(pair(group)) : 0;
    const int k_tiles = (call.k + kTileInputs - 1u) / kTileInputs;
    return {matrix, first_row, min(call.tile_rows, call.n - first_row), matrix, first_column, call.columns,
            0,      k_tiles};
  }
};

template <class Format>
class StreamingWarp {
  using Scales = typename Format::Scales;
  static constexpr int kStages = WeightStream<Format>::kStages;

 public:
  __device__ StreamingWarp(const FewRowsBlock& block, int warp)
      : call_(block.call),
        block_(block),
        members_(call_.members),
        member_(warp & (members_ - 1)),
        group_(call_.teams.divide(warp >> call_.member_bits)),
        first_row_(((warp >> call_.member_bits) - group_ * call_.teams.value) * kWarpRows),
        shared_(block.shared + call_.first_group_offset + group_ * call_.group_bytes),
        item_(block.item(group_)) {}

  __device__ void run() {
    // Not by warp_id(), which stream_async() must not see in an address.
    const SharedAddress ring = block_.ring(threadIdx.x / kWarpSize);
    WeightStream<Format> stream(call_, item_, first_row_, member_, ring);
    if (call_.has_head_start && !call_.has(kConstantWeights | kExperts)) prefetch(stream);
    const ResidentX<Format> x(call_, item_, at<GroupShared>(shared_pointer(shared_)),
                              (first_row_ / kWarpRows << call_.member_bits) + member_);

    // Loads return in order, so x goes ahead of the weights, unless those can leave before the wait.
    const bool is_early = call_.has(kConstantWeights);
    if (!is_early) wait_for_prior_kernels();
    const PendingIndex id =
        call_.has(kExperts) ? fetch_index(call_.routing.ids, block_.pair(group_)) : PendingIndex();
    if (!is_early) x.request(), commit_copies();
    if (call_.has(kExperts)) stream.enter_matrix(item_.matrix = local_expert(call_, from_lane(id.get(), 0)));
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) {
      stream.request(member_ + stage * members_ < call_.row_slabs);
      if (stage == 0 && item_.matrix >= 0) request_scales(x);
      commit_copies();
    }
    const Scales scales(call_, window(), first_row_);
    if (is_early) {
      wait_for_prior_kernels();
      x.request(), commit_copies();
      stream.prefetch();  // What follows the ring, since memory would be idle until x has come
      wait_for_copies<0>();
    }
    wait_for_copies<kStages>();
    x.arrange();
    wait_for_copies<kStages - 1>();
    sync_streaming_warps(call_);

    float sums[1][4] = {};
    const SharedAddress x_start = pinned(x.lane_start());
#pragma unroll 1
    for (int slab = member_; slab < call_.row_slabs; slab += members_) {
      const bool refills = slab + kStages * members_ < call_.row_slabs;
      Piece pieces[2];
      stream.take(pieces, refills);
      // The next kernel's first loads keep memory busy once this one has no more.
      if (!refills) let_next_kernel_start();
      const SharedAddress x_of_slab = x_start + slab * kSlabRounds<Format> * 64;
      multiply_slab<Format>(sums, call_, pieces, scales, slab,
                            [&](int round) { return ResidentX<Format>::load_round(x_of_slab, round); });
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      store_shared(
          ring + (2 * quad_lane() + i % 2) * kPartColumnBytes + call_.row_of_quad(quad_id(), i / 2) * 4,
          sums[0][i]);
  }

 private:
  __device__ Window window() const { return {shared_ + call_.scales_offset, item_, 0, item_.end_k_tile}; }

  __device__ void prefetch(const WeightStream<Format>& stream) const {
    stream.prefetch();
    if constexpr (Scales::kKind == ScaleKind::groups) {
      const int row = first_row_ + lane_id();
      if (member_ == 0 && lane_id() < kWarpRows && row < item_.rows)
        prefetch_line(GroupWindow::first_entry(call_, window(), call_.scales, row));
    }
  }

  // A team fetches those of its own rows.
  __device__ void request_scales(const ResidentX<Format>& x) const {
    if constexpr (Scales::kKind == ScaleKind::groups) {
      if (kWarpSize * member_ < kWarpRows << call_.scales.piece_bits)
        GroupWindow::request(call_, window(), first_row_, first_row_ + kWarpRows,
                             kWarpSize * member_ + lane_id(), kWarpSize * members_, Format::kMayHaveZeros);
    } else if constexpr (Scales::kKind == ScaleKind::blocks) {
      if (!call_.has(kBlockScales)) return;
#pragma unroll 1
      for (int k_tile = 16 * member_ + lane_id() / 2u; k_tile < item_.end_k_tile; k_tile += 16 * members_)
        BlockScales::request_block(call_, window(), k_tile, first_row_, lane_id() % 2u);
      if (!call_.has(kXGroupScales)) return;
      x.for_each_scale(item_.end_k_tile, [&](int k_tile, int column) {
        BlockScales::request_column(call_, window(), k_tile, column, item_.first_column + column);
      });
    }
  }

  const FewRowsCall& call_;
  const FewRowsBlock& block_;
  const int& members_;
  const int member_, group_, first_row_;
  const SharedAddress shared_;  // The group's
  WorkItem item_;
};

// Takes four neighbouring rows of one group's sums. Neighbouring lanes have the same rows of the other
// groups.
template <OutputKind kKind>
class EpilogueThread {
 public:
  __device__ explicit EpilogueThread(const FewRowsBlock& block) : call_(block.call), block_(block) {}

  // While the weights stream.
  __device__ void prepare() {
    const int thread = threadIdx.x - call_.streaming_warps * kWarpSize, quad = thread >> call_.group_bits;
    group_ = thread - (quad << call_.group_bits), first_m_ = call_.tile_quads.divide(quad);
    const int row = 4 * (quad - first_m_ * call_.tile_quads.value);
    item_ = block_.item(group_);
    exists_ = row < item_.rows && first_m_ < call_.out_row_step && group_ < call_.groups;
    outputs_ = {call_, item_.x_matrix, item_.first_row + row, item_.rows - row};
    parts_ = block_.ring((group_ * call_.teams.value + row / kWarpRows) << call_.member_bits) +
             row % kWarpRows * 4;
    wait_for_prior_kernels();
    let_next_kernel_start();  // As far as this warp is concerned

    if (call_.has(kExperts) && exists_)
      item_.matrix = local_expert(call_, load_index(call_.routing.ids, block_.pair(group_)));
    if (block_.tile == 0 && thread == 0) call_.routing.note_pair(block_.slice, item_.matrix >= 0);
    has_sums_ = exists_ && item_.matrix >= 0;
    find_affines(row);
    x_scale_ = 1, residual_ = {};
    fetch(first_m_);
  }

  __device__ void finish() {
#pragma unroll 1
    for (int first = 0; first < out_rows(); first += call_.out_row_step) {
      const int m = first + first_m_;
      const bool is_live = exists_ && m < out_rows();
      float values[4] = {};
      if (has_sums_ && is_live) {
        add_parts(values, m);
        for (int i = 0; i < 4; ++i) values[i] = affines_[i](values[i] * x_scale_);
      }
#pragma unroll 1
      for (int bit = 1; bit < call_.groups; bit *= 2) {
        for (float& value : values) value += __shfl_xor_sync(kAllLanes, value, bit);
      }
      if (is_live && group_ == 0) outputs_.write(call_, out_row(m), values, residual_);
      fetch(m + call_.out_row_step);
    }
  }

 private:
  __device__ int terms_log2() const { return kKind == OutputKind::any ? call_.terms_log2 : 0; }
  __device__ int out_rows() const { return call_.columns >> terms_log2(); }
  __device__ int out_row(int m) const { return call_.has(kExperts) ? block_.slice : m; }

  // The routing weight goes into them.
  __device__ void find_affines(int row) {
    PendingAffine pending[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (call_.has(kAffine) && has_sums_ && row + i < item_.rows)
        pending[i] = {call_, item_.matrix, item_.first_row + row + i};
    }
    const FloatRows& weights = call_.routing.weights;
    const PendingFloat weight =
        has_sums_ ? PendingFloat(weights.row, group_, block_.slice * weights.row_stride) : PendingFloat();
    const float factor = weight.get(weights.row, 1);
    for (int i = 0; i < 4; ++i)
      affines_[i] = {pending[i].get(call_).scale * factor, pending[i].get(call_).bias * factor};
  }

  __device__ void fetch(int m) {
    if (!exists_ || m >= out_rows()) return;
    if (call_.has(kXRowScales))
      x_scale_ = element_at(call_.x_scales, item_.x_matrix, item_.first_column + m, 0);
    if (group_ == 0) residual_ = outputs_.fetch_residual(call_, out_row(m));
  }

  __device__ void add_parts(float (&values)[4], int m) const {
    constexpr int kAtOnce = 4;
    const int count = call_.members, pitch = call_.ring_bytes;
#pragma unroll 1
    for (int term = 0, column = m << terms_log2(); term < 1 << terms_log2(); ++term, ++column) {
#pragma unroll 1
      for (int member = 0; member < count; member += kAtOnce) {
        float4 loaded[kAtOnce] = {};
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          if (i < count)
            loaded[i] = load_shared<float4>(parts_ + column * kPartColumnBytes + (member + i) * pitch);
        }
        for (const float4& part : loaded) add_quad(values, 0, part);
      }
    }
  }

  const FewRowsCall& call_;
  const FewRowsBlock& block_;
  WorkItem item_;
  int group_, first_m_;
  bool exists_, has_sums_;
  SharedAddress parts_;
  Outputs<4, kKind> outputs_;
  Affine affines_[4];
  float x_scale_;
  typename Outputs<4, kKind>::Residual residual_;
};

template <class Format>
__global__ void __launch_bounds__(kMostFewRowsWarps* kWarpSize)
    few_rows_kernel(const __grid_constant__ FewRowsCall call) {
  const FewRowsBlock block = {call, shared_address(dynamic_shared()), int(blockIdx.x), int(blockIdx.y)};
  const int warp = warp_id();
  const bool streams = warp < call.streaming_warps;
  if (threadIdx.x >= blockDim.x - kWarpSize) call.first_lines.prefetch(lane_id(), kWarpSize);
  if (streams) StreamingWarp<Format>(block, warp).run();
  with_output_kind(call, [&](auto kind) {
    EpilogueThread<decltype(kind)::value> thread(block);
    if (!streams) thread.prepare();
    // The streaming warps hand their sums over. racecheck overlooks a barrier at which warps already wait
    // while the streaming warps meet at their own, so it takes two.
    __syncthreads(), __syncthreads();
    if (!streams) thread.finish();
  });
}

}  // namespace decodeops::gemv
