// One warp's stream of weights, from memory through a ring of its own in shared memory to registers.
#pragma once

#include "gemv/few_rows/plan.cuh"

namespace decodeops::gemv {

// At 4 bits, memory leaves time for about 300 instructions a slab, and decoding takes most of them. So every
// address here is worked out once and then only stepped.
template <class Format>
class WeightStream {
  using Slab = Swizzled<kSlabRowBytes>;

 public:
  static constexpr int kStages = ring_stages(Format::kWeightBits), kRingBytes = kStages * kSlabBytes;

  // Of the item's 16 rows from `first_row` on, it takes `first_slab` and the team's later turns.
  __device__ WeightStream(const FewRowsCall& call, const WorkItem& item, int first_row, int first_slab,
                          SharedAddress ring)
      : call_(call) {
    const uint32_t row = lane_id() / 8u, chunk = lane_id() % 8u,
                   byte = first_slab * kSlabRowBytes + chunk * 16;
    from_ = pinned(
        &element_at(call.weight, item.matrix, ((item.first_row + first_row) >> call.stack_shift) + row) +
        byte);
    live_bytes_ = call.row_bytes - byte;
    live_rows_ = ((item.rows - first_row) >> call.stack_shift) - row;
    const int3 place = Format::lane_place();
    const uint32_t offset = Slab::offset(ring_row(row), chunk);
    to_ = pinned(ring + offset);
    read_offset_ = pinned(Slab::offset(ring_row(place.x + 8 * place.y), place.z) - offset);
  }

  // For a stream that was made for matrix 0, before its own was known. A negative one has no weights.
  __device__ void enter_matrix(int matrix) {
    from_ += max(0, matrix) * call_.weight.stride[0];
    if (matrix < 0) live_rows_ = 0;
  }

  // Brings the first slabs to L2, which is allowed before the kernels ahead have ended.
  __device__ void prefetch() const {
    const int slab = lane_id() % 8u, skipped = slab * call_.turn_bytes;
    if (slab >= call_.prefetched_slabs || skipped >= live_bytes_) return;
    for_each_row(live_rows_, [&](int, const uint8_t* from, bool is_live) {
      if (is_live) prefetch_line(from + skipped);
    });
  }

  // Refills the oldest stage, if a slab `exists` for it.
  __device__ void request(bool exists) {
    if (exists) {
      for_each_row(live_bytes_ > 0 ? live_rows_ : 0, [&](int row, const uint8_t* from, bool is_live) {
        stream_async(Slab::skip_rows(to_, ring_row(row)), from, is_live);
      });
    }
    from_ += static_cast<uint32_t>(call_.turn_bytes), live_bytes_ -= call_.turn_bytes;
    const bool wraps = stage_ == kStages - 1;
    to_ += wraps ? kSlabBytes - kRingBytes : kSlabBytes, stage_ = wraps ? 0 : stage_ + 1;
  }

  // A slab moves to registers whole, so that its stage can be refilled before the arithmetic starts.
  __device__ void take(Piece (&pieces)[2], bool refills) {
    wait_for_copies<kStages - 1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2; ++i) Format::load_piece(pieces[i], to_ + read_offset_, kSlabBytes / 2, i);
    __syncwarp();
    request(refills);
    commit_copies();  // Even an empty group, so that the wait is always for the same number
  }

 private:
  template <class Visit>
  __device__ void for_each_row(int live_rows, Visit visit) const {
    visit(0, from_, live_rows > 0);
    visit(4, from_ + call_.row_offsets[0], live_rows > 4);
    visit(8, from_ + call_.row_offsets[1], live_rows > call_.third_row);
    visit(12, from_ + call_.row_offsets[2], live_rows > call_.third_row + 4);
  }

  // Where two quads read 64 bytes each of neighbouring rows, those must be swizzled into different halves.
  __device__ static uint32_t ring_row(uint32_t row) {
    if constexpr (Format::kOrder != Order::runs || Format::kWeightBits != 4) return row;
    return (row & 10) | (row & 1) << 2 | (row & 4) >> 2;
  }

  const FewRowsCall& call_;
  const uint8_t* from_;
  int live_bytes_, live_rows_;
  int stage_ = 0;
  SharedAddress to_;
  uint32_t read_offset_;  // From where a lane copies to, to where it reads
};

}  // namespace decodeops::gemv
