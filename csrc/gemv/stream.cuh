// One warp's stream of weights, from memory through L2 and a ring in shared memory to registers.
#pragma once

#include "gemv/formats.cuh"

namespace decodeops::gemv {

constexpr int kUnitBytes = kUnitRows * kUnitRowBytes;

template <class Format>
struct Call : Problem {
  typename Format::Params format;
  int chunks = 0;  // Units along K
  int stages = 0;  // Units in a warp's ring
  int lead = 0, burst = 0, bulk = 0;

  __host__ __device__ int row_bytes() const { return k / 8 * (8 * kUnitRowBytes / Format::kInputs); }
};

template <class Format>
struct Unit {
  UnitWords words;
  typename Format::Scales scales;
};

// Yields `count` units from `first` on, along K and then down to the next 16 rows.
template <class Format, int kStages>
class WeightStream {
 public:
  static constexpr int kRingBytes = kStages * kUnitBytes;

  __device__ WeightStream(const Call<Format>& call, const UnitPlace& first, int count, char* ring)
      : call_(call),
        ring_(ring),
        next_(first),
        copying_(first),
        prefetching_(first),
        left_(count),
        unfetched_(count) {}

  __device__ int left() const { return left_; }
  __device__ const UnitPlace& place() const { return next_; }

  // Safe while earlier kernels still run.
  __device__ void prefetch(int units, bool weights = true) {
    units = min(units, unfetched_);
    unfetched_ -= units;
#pragma unroll 1
    while (units > 0) {
      const int run = min(units, call_.chunks - prefetching_.chunk),
                row = prefetching_.row + lane_id() % kUnitRows;
      const int begin = prefetching_.chunk, end = begin + run;
      if (row < prefetching_.end_row) {
        const uint8_t* bytes = &element_at(call_.weight, prefetching_.batch, row);
        const int end_byte = min(end * kUnitRowBytes, call_.row_bytes());
        if (call_.bulk == 1) {
          if (lane_id() < kUnitRows)
            prefetch_bytes(bytes + begin * kUnitRowBytes, end_byte - begin * kUnitRowBytes);
        } else if (call_.bulk > 1) {
#pragma unroll 1
          for (int byte = begin * kUnitRowBytes + lane_id() / kUnitRows * call_.bulk; byte < end_byte;
               byte += 2 * call_.bulk)
            prefetch_line(bytes + byte);
        }
        if (lane_id() >= kUnitRows) {
          Format::prefetch_scales(call_.format, prefetching_.batch, row, begin * Format::kInputs,
                                  min(end * Format::kInputs, call_.k) - 1);
        }
      }
      advance(prefetching_, run);
      units -= run;
    }
  }

  __device__ void start() {
    if (left_ > 0) scales_ = Format::fetch_scales(call_.format, next_, call_.k);
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) copy_unit(stage, stage < left_);
  }

  // A unit moves to registers whole, so that its stage can be refilled before the arithmetic starts.
  __device__ Unit<Format> take() {
    Unit<Format> unit;
    unit.scales = scales_;
    advance(next_, 1);
    if (--left_ > 0) scales_ = Format::fetch_scales(call_.format, next_, call_.k);
    wait_for_copies<kStages - 1>();
    __syncwarp();
    Format::read(unit.words, tile(stage_));
    __syncwarp();
    copy_unit(stage_, kStages <= left_);
    stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
    if (unfetched_ > 0 && left_ - unfetched_ <= call_.lead) prefetch(call_.burst);
    return unit;
  }

 private:
  __device__ UnitTile tile(int stage) const { return {ring_ + stage * kUnitBytes}; }

  __device__ void advance(UnitPlace& place, int units) const {
    place.chunk += units;
    if (place.chunk == call_.chunks) {
      place.chunk = 0;
      place.row += kUnitRows;
    }
  }

  // Commits a group even after the last unit, so that take() can always wait for a fixed number.
  __device__ void copy_unit(int stage, bool exists) {
    if (exists) {
      const int row = lane_id() / 8, byte = copying_.chunk * kUnitRowBytes + lane_id() % 8 * 16;
      const int live_rows = byte < call_.row_bytes() ? copying_.end_row - copying_.row - row : 0;
      const uint8_t* from = &element_at(call_.weight, copying_.batch, copying_.row + row) + byte;
#pragma unroll
      for (int i = 0; i < kUnitRows; i += 4) {
        copy_async<16>(tile(stage).chunk(row + i, lane_id() % 8), from + i * call_.weight.stride[1],
                       i < live_rows ? 16 : 0);
      }
      advance(copying_, 1);
    }
    commit_copies();
  }

  const Call<Format>& call_;
  char* const ring_;
  UnitPlace next_, copying_, prefetching_;
  int left_, unfetched_, stage_ = 0;
  typename Format::Scales scales_;  // Of the next unit
};

}  // namespace decodeops::gemv
