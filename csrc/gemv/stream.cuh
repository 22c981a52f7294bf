// One warp's stream of weights, from memory through a ring in shared memory to registers.
#pragma once

#include "gemv/formats.cuh"

namespace decodeops::gemv {

constexpr int kUnitBytes = kUnitRows * kUnitRowBytes;

template <class Format>
struct Call : Problem {
  typename Format::Params format;
  int chunks = 0;     // Units along K
  int row_bytes = 0;  // Of the weights
  int head = 0;
};

// Yields `count` units from `first` on: along K and then, if kWraps, down to the next 16 rows.
//
// At 4 bits, memory leaves time for about 500 instructions a unit, and decoding takes half of them. So every
// address here is worked out once and then only stepped.
template <class Format, int kStages, bool kWraps>
class WeightStream {
  using Scales = typename Format::Scales;

 public:
  static constexpr int kRingBytes = kStages * kUnitBytes;

  __device__ WeightStream(const Call<Format>& call, const UnitPlace& first, int count, SharedAddress ring)
      : call_(call), scale_cursor_(call.format, first), left_(count) {
    const int row = lane_id() / 8, chunk = lane_id() % 8;
    row_start_ = &element_at(call.weight, first.batch, first.row + row);
    byte_ = first.chunk * kUnitRowBytes + chunk * 16;
    live_rows_ = first.end_row - first.row - row;
    copy_target_ = pinned(ring + UnitTile::offset(row, chunk));
    read_source_ = pinned(ring + Format::Words::lane_offset());
  }

  // Asks L2 for the first units, which is safe while earlier kernels still run.
  __device__ void prefetch() const {
    scale_cursor_.prefetch(call_.format, call_.k);
    if (lane_id() % 4 != 0) return;
#pragma unroll 1
    for (int byte = byte_; byte < min(byte_ + min(left_, call_.head) * kUnitRowBytes, call_.row_bytes);
         byte += kUnitRowBytes) {
#pragma unroll
      for (int i = 0; i < kUnitRows; i += 4) {
        if (i < live_rows_) prefetch_line(row_start_ + byte + i * call_.weight.stride[1]);
      }
    }
  }

  __device__ void start() {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) request(stage, stage < left_);
  }

  // Calls consume(words, scales) for each unit. A unit moves to registers whole, so that its stage can be
  // refilled before the arithmetic starts.
  template <class Consume>
  __device__ void for_each(Consume consume) {
    while (left_ > 0) {
#pragma unroll
      for (int stage = 0; stage < kStages; ++stage) {
        wait_for_copies<kStages - 1>();
        __syncwarp();
        const typename Format::Words words(read_source_ + stage * kUnitBytes);
        const Scales scales(call_.format, pending_[stage]);
        __syncwarp();
        request(stage, kStages < left_);
        consume(words, scales);
        if (--left_ == 0) return;
      }
    }
  }

 private:
  // Commits a group even after the last unit, so that the wait can always be for a fixed number.
  __device__ void request(int stage, bool exists) {
    if (exists) {
      pending_[stage] = scale_cursor_.fetch(call_.format, call_.k);
      const uint8_t* from = row_start_ + static_cast<uint32_t>(byte_);
      const int live_rows = byte_ < call_.row_bytes ? live_rows_ : 0;
#pragma unroll
      for (int i = 0; i < kUnitRows; i += 4, from += 4 * call_.weight.stride[1]) {
        copy_async<16>(UnitTile::skip_rows(copy_target_, i) + stage * kUnitBytes, from, i < live_rows);
      }
      byte_ += kUnitRowBytes;
      if (kWraps && byte_ >= call_.chunks * kUnitRowBytes) {
        byte_ &= kUnitRowBytes - 1;
        row_start_ += kUnitRows * call_.weight.stride[1];
        live_rows_ -= kUnitRows;
        scale_cursor_.next_rows(call_.format);
      }
    }
    commit_copies();
  }

  const Call<Format>& call_;
  typename Format::ScaleCursor scale_cursor_;
  int left_;
  const uint8_t* row_start_;
  int byte_;
  int live_rows_;
  SharedAddress copy_target_, read_source_;
  typename Format::PendingScales pending_[kStages];
};

}  // namespace decodeops::gemv
