// The expert kernel's x: a slab in shared memory, with the same inputs of each of a pass's pairs.
#pragma once

#include "gemv/activations.cuh"
#include "gemv/experts_schedule.cuh"

namespace decodeops::gemv {

// It holds all of K if that fits. Odd columns swap the halves of every 128 bytes, so that two columns that
// are read together share no bank.
template <class Format>
class XSlab {
  static constexpr int kUnitOctets = Format::kInputs / 8, kChunkBytes = 16 * kUnitOctets;

 public:
  // Where a lane finds its B operands.
  struct Reader {
    SharedAddress first, last;  // Spare columns repeat the last one
    int band_bytes;

    __device__ uint4 load(int round) const { return load_shared((first ^ round % 2 * 64) + round / 2 * 128); }

    __device__ void next_band() { first = min(first + band_bytes, last); }
    __device__ void next_unit() { first += kChunkBytes, last += kChunkBytes; }
  };

  __device__ XSlab(const ExpertCall& call, int columns)
      : call_(call), columns_(columns), chunks_(call.splits * call.split_chunks) {
    if (columns * chunks_ > call.x_chunks) chunks_ = call.x_chunks / columns;
  }

  __device__ int chunks() const { return chunks_; }

  // `column` is the lane's in the first band.
  __device__ Reader reader(int column, int first_chunk) const {
    const SharedAddress last = address(columns_ - 1, first_chunk * kUnitOctets + quad_lane());
    return {address(min(column, columns_ - 1), first_chunk * kUnitOctets + quad_lane()),
            last ^ ((column ^ (columns_ - 1)) & 1) * 64, 8 * chunks_ * kChunkBytes};
  }

  __device__ void request(const PairList& list, int first_chunk) const {
    for_each_octet([&](int column, int octet) {
      const int pair = PairList::first_pair(call_) + list[column], token = call_.top_k.divide(pair);
      const int input = first_chunk * Format::kInputs + 8 * octet;
      copy_async<16>(address(column, octet),
                     row_at(call_.x, token, pair - token * call_.top_k.value) + 2 * input, input < call_.k);
    });
    commit_copies();
  }

  // After the copies have landed.
  __device__ void arrange_for_format() const {
    if constexpr (Format::kInterleaved) {
      static_assert(kUnitOctets == kWarpSize);
      for_each_octet([&](int column, int octet) {
        const uint4 arranged = arrange<Format>(load_shared(address(column, octet)));
        __syncwarp();
        store_shared(address(column, octet - lane_id() + Format::slot_of(lane_id())), arranged);
      });
    }
  }

 private:
  __device__ SharedAddress address(int column, int octet) const {
    return shared_address(dynamic_shared()) + call_.x_offset + column * chunks_ * kChunkBytes +
           16 * (octet ^ (column & 1) * 4);
  }

  // The warps take turns at slices of 32 octets.
  template <class Visit>
  __device__ void for_each_octet(Visit visit) const {
    const int octets = chunks_ * kUnitOctets, slices = ceil_div(octets, kWarpSize);
#pragma unroll 1
    for (int column = 0, slice = warp_id();; slice += warp_count()) {
#pragma unroll 1
      while (slice >= slices) slice -= slices, ++column;
      if (column >= columns_) return;
      const int octet = slice * kWarpSize + lane_id();
      if (kUnitOctets == kWarpSize || octet < octets) visit(column, octet);
    }
  }

  const ExpertCall& call_;
  const int columns_;
  int chunks_;
};

}  // namespace decodeops::gemv
