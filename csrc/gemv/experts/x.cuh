// The expert kernel's x: a slab in shared memory, with the same inputs of each of a pass's pairs.
#pragma once

#include "gemv/experts/pairs.cuh"
#include "gemv/experts/unit.cuh"

namespace decodeops::gemv {

// a / b for a below 2^16, in a fifth of an integer division's instructions.
__device__ inline int small_quotient(int a, int b) { return static_cast<int>(__fdividef(a + 0.5f, b)); }

// It holds all of K if that fits. Odd columns swap their halves, so that two columns that are read together
// share no bank.
template <class Format>
class XSlab {
  static constexpr int kOctets = kChunkOctets<Format>, kChunkBytes = 16 * kOctets;

 public:
  // For `columns` pairs of the list, from `first_place` on.
  __device__ XSlab(const ExpertCall& call, int first_place, int columns)
      : call_(call),
        first_place_(first_place),
        columns_(columns),
        chunks_(min(call.split_chunks, small_quotient(call.x_chunks, columns) & -call.splits)) {}

  __device__ int columns() const { return columns_; }
  __device__ int chunks() const { return chunks_; }
  __device__ int pair(int column) const { return PairList(call_)[first_place_ + column]; }

  __device__ XReader reader(int chunk) const {
    const int lane = pinned(lane_id()), quad = lane / 4, last = afresh(columns_) - 1;
    const int octet = chunk * kOctets + lane % 4;
    return {column(min(quad, last)).address(octet), column(lane % 4 * 2).scales + chunk * scale_pitch(),
            column(last).address(octet) ^ ((quad ^ last) & 1) * 64, 8 * chunks_ * kChunkBytes};
  }

  __device__ void next_turn(XReader& reader) const {
    reader.first += call_.splits * kChunkBytes;
    reader.last += call_.splits * kChunkBytes;
    reader.scales += call_.splits * scale_pitch();
  }

  __device__ void request(int first_chunk) const {
    const int skipped = first_chunk * kOctets;
    for_each_column([&](int index, const XColumn<Format>& column) {
      const int token = call_.top_k.divide(pair(index)), choice = pair(index) - token * call_.top_k.value;
      column.request(row_at(call_.x, token, choice) + 16 * skipped, call_.k / 8 - skipped);
    });
    commit_copies();
  }

  // After the copies have landed.
  __device__ void arrange_for_format() const {
    if (kArrangesX<Format>)
      for_each_column([&](int, const XColumn<Format>& column) { column.arrange_for_format(call_.x.dtype); });
  }

 private:
  __device__ int scale_pitch() const { return columns_ * sizeof(float); }

  __device__ XColumn<Format> column(int index, int first = 0, int step = 0) const {
    const SharedAddress base = shared_address(dynamic_shared());
    return {base + call_.x_offset + index * chunks_ * kChunkBytes,
            (index & 1) * 4,
            chunks_ * kOctets,
            base + call_.x_scales_offset + index * 4,
            scale_pitch(),
            first,
            step};
  }

  // The warps take turns at the columns, or share them if they are few.
  template <class Visit>
  __device__ void for_each_column(Visit visit) const {
    const int sharers = max(1, small_quotient(warp_count(), afresh(columns_)));
    const int warp = from_lane(afresh(threadIdx.x) / kWarpSize, 0), first = small_quotient(warp, sharers);
#pragma unroll 1
    for (int index = first; index < columns_; index += warp_count())
      visit(index, column(index, (warp - first * sharers) * kWarpSize, sharers * kWarpSize));
  }

  const ExpertCall& call_;
  const int first_place_, columns_, chunks_;
};

}  // namespace decodeops::gemv
