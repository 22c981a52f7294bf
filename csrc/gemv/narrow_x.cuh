// The narrow kernel's x: each block brings its own part to shared memory.
#pragma once

#include "gemv/activations.cuh"

namespace decodeops::gemv {

constexpr int kNarrowWarps = 16;

struct NarrowCall : Call {
  int columns = 0;  // Of the B operand
  int panel_rows = 0;

  int x_rows_log2 = 0;  // Warps load this many rows of x side by side
  Divisor warp_units;   // The length of a warp's run
  Divisor chunk_divisor, split_divisor;
  Divisor panel_quads;  // Groups of four rows

  // Shared memory holds the rings, x, the scales, the warps' sums and the rows' affine maps, in this order.

  int x_offset = 0, x_bytes = 0, x_pitch = 0, scales_offset = 0, sums_offset = 0, affine_offset = 0,
      shared_bytes = 0;
};

// A warp takes 32 octets of one row at a time.
template <class Format>
class XLoader {
  static constexpr int kSliceBytes = kWarpSize * 16;

 public:
  __device__ XLoader(const NarrowCall& call, int batch, int first_input, int warp)
      : call_(call),
        batch_(batch),
        m_(warp & ((1 << call.x_rows_log2) - 1)),
        first_input_(first_input),
        first_byte_(m_ < call.m ? (warp >> call.x_rows_log2) * kSliceBytes + lane_id() * 16 : call.x_bytes),
        step_((kNarrowWarps >> call.x_rows_log2) * kSliceBytes) {}

  // In its own order: a copy that scatters is cut into many small requests, and all blocks want these lines.
  __device__ void request() {
    if (is_fp4()) return fetch_fp4(first_byte_);
    if (!is_operand_already(call_)) return;
    const char* from = row_at(call_.x, batch_, m_) + 2 * first_input_ + first_byte_;
    const SharedAddress to = shared_address(column(m_));
    const int live_bytes = 2 * (call_.k - first_input_);
#pragma unroll 1
    for (int byte = first_byte_; byte < call_.x_bytes; byte += step_, from += step_)
      copy_async<16>(to + byte, from, byte < live_bytes);
  }

  // After the copies have landed.
  __device__ void arrange_for_format() {
    constexpr int kUnitOctets = Format::kInputs / 8;
    const int move = 16 * (Format::slot_of(lane_id() % kUnitOctets) - lane_id() % kUnitOctets);
    if (is_fp4()) {
#pragma unroll 1
      for (int byte = first_byte_; byte < call_.x_bytes; fetch_fp4(byte)) {
#pragma unroll
        for (int i = 0; i < kFp4InFlight; ++i, byte += step_) {
          if (byte < call_.x_bytes) at<uint4>(column(m_) + byte + move) = fp4_[i].arranged();
        }
      }
    } else if (is_operand_already(call_)) {
#pragma unroll 1
      for (int byte = first_byte_; Format::kInterleaved && byte < call_.x_bytes; byte += 2 * step_) {
        char* octet = column(m_) + byte;
        const int second = byte + step_ < call_.x_bytes ? step_ : 0;
        const uint4 arranged[] = {arrange<Format>(at<uint4>(octet)),
                                  arrange<Format>(at<uint4>(octet + second))};
        __syncwarp();
        at<uint4>(octet + move) = arranged[0];
        at<uint4>(octet + second + move) = arranged[1];
      }
    } else {
#pragma unroll 1
      for (int byte = first_byte_; byte < call_.x_bytes; byte += step_) {
        Octet x = load_x(call_, batch_, m_, first_input_ / 8 + byte / 16);
#pragma unroll 1
        for (int term = 0; term < call_.terms; ++term)
          at<uint4>(column(m_ * call_.terms + term) + byte + move) = take_term<Format>(x);
      }
    }
  }

 private:
  static constexpr int kFp4InFlight = 4;

  __device__ bool is_fp4() const { return kTakesFp4<Format> && call_.x.dtype == DType::e2m1x2; }

  __device__ void fetch_fp4(int byte) {
#pragma unroll
    for (int i = 0; i < kFp4InFlight; ++i, byte += step_) {
      if (byte < call_.x_bytes) fp4_[i].fetch(call_, batch_, m_, first_input_ / 8 + byte / 16);
    }
  }

  __device__ char* column(int index) const {
    return dynamic_shared() + call_.x_offset + index * call_.x_pitch;
  }

  const NarrowCall& call_;
  const int batch_, m_, first_input_, first_byte_, step_;
  Fp4Octet fp4_[kFp4InFlight];
};

}  // namespace decodeops::gemv
