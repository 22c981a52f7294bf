// A unit's product in the expert kernels, and the columns of x that it reads in shared memory.
#pragma once

#include "gemv/activations.cuh"
#include "gemv/experts/call.cuh"
#include "gemv/experts/formats.cuh"

namespace decodeops::gemv {

template <class Format>
constexpr int kChunkOctets = Format::kInputs / 8;

// Some chunks of one row of x. A warp takes the slices of 32 octets from `first` on, `step` octets apart.
template <class Format>
struct XColumn {
  SharedAddress start;
  int swap;  // 4 to swap the halves of every 128 bytes, or 0
  int octets;
  SharedAddress scales;  // Of its chunks, where the format rescales them
  int scale_pitch;
  int first, step;

  __device__ SharedAddress address(int octet) const { return start + 16 * (octet ^ swap); }

  __device__ void request(const char* row, int live_octets) const {
#pragma unroll 1
    for (int octet = first + lane_id(); octet < octets; octet += step)
      copy_async<16>(address(octet), row + 16 * octet, octet < live_octets);
  }

  // After the copies have landed.
  __device__ void arrange_for_format(DType dtype) const {
#pragma unroll 1
    for (int slice = first; slice < octets; slice += step) {
      if constexpr (kRescalesX<Format>) {
        rescale(slice + lane_id(), dtype);
      } else if constexpr (Format::kInterleaved) {
        const uint4 arranged = arrange<Format>(load_shared(address(slice + lane_id())));
        __syncwarp();
        store_shared(address(slice + Format::slot_of(lane_id())), arranged);
      }
    }
  }

  __device__ void rescale(int octet, DType dtype) const {
    constexpr int kOctets = kChunkOctets<Format>;
    Octet x = unpack_octet(octet < octets ? load_shared(address(octet)) : uint4{}, dtype);
    const float scale = rescale_for_fp16(x);
    if (octet >= octets) return;
    store_shared(address(octet), pack_octet(x, DType::f16));
    if (octet % kOctets == 0) store_shared(scales + octet / kOctets * scale_pitch, scale);
  }
};

template <class Format>
constexpr bool kArrangesX = Format::kInterleaved || kRescalesX<Format>;

// Where a lane finds its B operands for a unit, and the scales of its two columns of sums.
struct XReader {
  SharedAddress first, scales;
  SharedAddress last = 0;  // Spare columns repeat the last one
  int band_bytes = 0;

  __device__ uint4 load(int round) const { return load_shared((first ^ round % 2 * 64) + round / 2 * 128); }
  __device__ void next_band() { first = min(first + band_bytes, last), scales += 8 * sizeof(float); }
};

// Adds to the first kBands bands of sums. Of more than two, it takes only those that `columns` reach.
template <class Format, int kBands, int kMostBands>
__device__ inline void add_unit_product(float (&sums)[kMostBands][4], const typename Format::Words& words,
                                        const typename Format::Scales& scales, const XReader& unit_x,
                                        int columns) {
  // Rounds are decoded once for all bands. A whole span of them would not fit in the registers.
  constexpr int kRounds = Format::kSpanRounds > 1 ? 2 : 1;
#pragma unroll
  for (int span_round = 0; span_round < Format::kInputs / 32; span_round += Format::kSpanRounds) {
    const typename Format::Span span(scales, span_round / Format::kSpanRounds);
#pragma unroll
    for (int round = span_round; round < span_round + Format::kSpanRounds; round += kRounds) {
      uint32_t a[kRounds][2][4];
#pragma unroll
      for (int i = 0; i < kRounds; ++i) decode_round(a[i][0], a[i][1], span, words, round + i);
      XReader x = unit_x;
#pragma unroll
      for (int band = 0; band < kBands; ++band, x.next_band()) {
        if (kBands > 2 && 8 * band >= afresh(columns)) break;
        float part[4] = {};
#pragma unroll
        for (int i = 0; i < kRounds; ++i) {
          const uint4 b = x.load(round + i);
          mma<typename Format::Operand>(part, a[i][0], b.x, b.y);
          mma<typename Format::Operand>(part, a[i][1], b.z, b.w);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float x_scale = kRescalesX<Format> ? load_shared<float>(x.scales + i % 2 * sizeof(float)) : 1;
          sums[band][i] = fmaf(part[i], span.scale(i / 2) * x_scale, sums[band][i]);
        }
      }
    }
  }
}

}  // namespace decodeops::gemv
