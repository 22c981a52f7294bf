// One warp's stream of weights, from memory through a ring in shared memory to registers.
#pragma once

#include "gemv/call.cuh"
#include "gemv/units.cuh"

namespace decodeops::gemv {

struct UnitPlace {
  int batch, row, end_row;  // Rows from `end_row` on are not read
  int chunk;
};

// Yields `count` units from `first` on: along K and then, if kWraps, from `end_chunk` down to the next 16
// rows. If kTakesTurns, it takes one unit in every `call.splits`.
//
// At 4 bits, memory leaves time for about 300 instructions a unit, and decoding takes most of them. So every
// address here is worked out once and then only stepped.
template <class Words, int kStages, bool kWraps, bool kTakesTurns = false>
class WeightStream {
 public:
  static constexpr int kRingBytes = kStages * kUnitBytes;

  __device__ WeightStream(const Call& call, const UnitPlace& first, int count, int end_chunk,
                          SharedAddress ring)
      : call_(call), left_(count), end_byte_(end_chunk * kUnitRowBytes) {
    const int row = lane_id() / 8, chunk = lane_id() % 8;
    row_start_ = &element_at(call.weight, first.batch, first.row + row);
    byte_ = first.chunk * kUnitRowBytes + chunk * 16;
    live_rows_ = first.end_row - first.row - row;
    copy_target_ = pinned(ring + UnitTile::offset(row, chunk));
    read_source_ = pinned(ring + Words::lane_offset());
  }

  // For a stream that was made for batch 0, before its own was known. A negative batch reads as zeros.
  __device__ void enter_batch(int batch) {
    row_start_ += max(0, batch) * call_.weight.stride[0];
    if (batch < 0) live_rows_ = 0;
  }

  // Brings the first unit to L2, which is allowed before the kernels ahead have ended.
  __device__ void prefetch() const {
    const int row = pinned(threadIdx.x) % 8 * 4;  // Pinning spares the main loop a register
    if (left_ > 0 && row < min(kUnitRows, live_rows_) && byte_ < static_cast<uint32_t>(call_.row_bytes))
      prefetch_line(row_start_ + byte_ + row * call_.weight.stride[1]);
  }

  __device__ void start(int first_stage = 0, int end_stage = kStages) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      if (first_stage <= stage && stage < end_stage) request(stage, stage < left_);
    }
  }

  __device__ bool is_at_last() const { return left_ == 1; }

  // Calls consume(words) for each unit. A unit moves to registers whole, so that its stage can be refilled
  // before the arithmetic starts.
  template <class Consume>
  __device__ void for_each(Consume consume) {
    while (left_ > 0) {
#pragma unroll
      for (int stage = 0; stage < kStages; ++stage) {
        wait_for_copies<kStages - 1>();
        __syncwarp();
        const Words words(read_source_ + stage * kUnitBytes);
        __syncwarp();
        request(stage, kStages < left_);
        consume(words);
        if (--left_ == 0) return;
      }
    }
  }

  // One step of for_each, for a caller with a loop of its own. Stages go round from 0.
  __device__ Words take(int stage) {
    wait_for_copies<kStages - 1>();
    __syncwarp();
    const Words words(read_source_ + stage * kUnitBytes);
    __syncwarp();
    request(stage, kStages < left_--);
    return words;
  }

 private:
  // Commits a group even after the last unit, so that the wait can always be for a fixed number.
  __device__ void request(int stage, bool exists) {
    if (exists) {
      const uint8_t* from = row_start_ + byte_;
      const int live_rows = byte_ < static_cast<uint32_t>(call_.row_bytes) ? live_rows_ : 0;
#pragma unroll
      for (int i = 0; i < kUnitRows; i += 4, from += 4 * call_.weight.stride[1]) {
        stream_async(UnitTile::skip_rows(copy_target_, i) + stage * kUnitBytes, from, i < live_rows);
      }
      byte_ += kUnitRowBytes * (kTakesTurns ? call_.splits : 1);
      if (kWraps && byte_ >= end_byte_) {
        byte_ -= call_.split_chunks * kUnitRowBytes;
        row_start_ += kUnitRows * call_.weight.stride[1];
        live_rows_ -= kUnitRows;
      }
    }
    commit_copies();
  }

  const Call& call_;
  int left_;
  const uint32_t end_byte_;
  const uint8_t* row_start_;
  uint32_t byte_;
  int live_rows_;
  SharedAddress copy_target_, read_source_;
};

}  // namespace decodeops::gemv
