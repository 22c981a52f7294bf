// The narrow kernel's x: each block brings its own part to shared memory.
#pragma once

#include "gemv/narrow/call.cuh"

namespace decodeops::gemv {

// A warp takes 512 bytes of one row at a time.
template <class Format, bool kIsOperand>
class XLoader {
  static constexpr int kSliceBytes = kWarpSize * 16, kElementBytes = narrow_format<Format>().x_element_bytes;

 public:
  __device__ XLoader(const NarrowCall& call, int batch, int first_input, int warp)
      : call_(call),
        batch_(batch),
        warp_(warp),
        m_(warp & ((1 << call.x_rows_log2) - 1)),
        first_input_(first_input),
        first_byte_(m_ < call.m ? (warp >> call.x_rows_log2) * kSliceBytes + lane_id() * 16 : call.x_bytes),
        step_((kNarrowWarps >> call.x_rows_log2) * kSliceBytes) {}

  // In its own order: a copy that scatters is cut into many small requests, and all blocks want these lines.
  __device__ void request() {
    if (is_fp4()) return fetch_fp4(first_byte_);
    if (!is_operand()) return;
    copy_row(column(m_), row_at(call_.x, batch_, m_));
    if (call_.norm_weight.data && m_ == 0)
      copy_row(norm_weight(), static_cast<const char*>(call_.norm_weight.data));
  }

  // After the copies have landed. All of the block's threads call it.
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
    } else if (call_.norm_weight.data) {
      normalize(move);
    } else if (is_operand()) {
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
        const int octet = first_input_ / 8 + byte / 16;
        Octet x =
            8 * octet < call_.k ? load_octet(row_at(call_.x, batch_, m_), octet, call_.x.dtype) : Octet();
#pragma unroll 1
        for (int term = 0; term < call_.terms; ++term) {
          const Octet value = kOperand == DType::f16 ? x : take_term(x);
          at<uint4>(column(m_ * call_.terms + term) + byte + move) =
              arrange<Format>(pack_octet(value, kOperand));
        }
      }
    }
  }

 private:
  static constexpr int kFp4InFlight = 4;
  static constexpr DType kOperand = kIsHalf<typename Format::Operand> ? DType::f16 : DType::bf16;

  __device__ bool is_operand() const {
    return kIsOperand || __builtin_expect(is_operand_already(call_), true);
  }
  __device__ bool is_fp4() const {
    return !kIsOperand && kTakesFp4<Format> && call_.x.dtype == DType::e2m1x2;
  }

  __device__ void copy_row(char* column, const char* row) const {
    const char* from = row + kElementBytes * first_input_ + first_byte_;
    const SharedAddress to = shared_address(column);
    const int live_bytes = kElementBytes * (call_.k - first_input_);
#pragma unroll 1
    for (int byte = first_byte_; byte < call_.x_bytes; byte += step_, from += step_)
      copy_async<16>(to + byte, from, byte < live_bytes);
  }

  // Of this warp's row. Its barrier also publishes the norm's weight.
  __device__ float inverse_rms() const {
    float squares[2] = {};
#pragma unroll 1
    for (int byte = first_byte_; byte < call_.x_bytes; byte += step_) {
      const Octet x = unpack_octet(at<uint4>(column(m_) + byte), kOperand);
#pragma unroll
      for (int i = 0; i < 8; ++i) squares[i % 2] = fmaf(x[i], x[i], squares[i % 2]);
    }
    float* by_warp = reinterpret_cast<float*>(dynamic_shared() + call_.sums_offset);  // Not yet in use
    const float mine = sum_lanes(squares[0] + squares[1]);
    if (lane_id() == 0) by_warp[warp_] = mine;
    __syncthreads();
    const int other = m_ + (lane_id() % kNarrowWarps << call_.x_rows_log2);
    const float total = sum_lanes<1, kNarrowWarps>(other < kNarrowWarps ? by_warp[other] : 0);
    return rsqrtf(fmaf(total, call_.one_over_k, call_.norm_eps));
  }

  // Rounds as the rmsnorm op does, and arranges the result.
  __device__ void normalize(int move) const {
    const float scale = inverse_rms();
#pragma unroll 1
    for (int byte = first_byte_; byte < call_.x_bytes; byte += step_) {
      Octet x = unpack_octet(at<uint4>(column(m_) + byte), kOperand);
      const Octet weight = unpack_octet(at<uint4>(norm_weight() + byte), kOperand);
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] = x[i] * weight[i] * scale;
      if constexpr (Format::kInterleaved) __syncwarp();
      at<uint4>(column(m_) + byte + move) = arrange<Format>(pack_octet(x, kOperand));
    }
  }

  __device__ void fetch_fp4(int byte) {
#pragma unroll
    for (int i = 0; i < kFp4InFlight; ++i, byte += step_) {
      if (byte < call_.x_bytes) fp4_[i].fetch(call_, batch_, m_, first_input_ / 8 + byte / 16);
    }
  }

  __device__ char* column(int index) const {
    return dynamic_shared() + call_.x_offset + index * call_.x_pitch;
  }

  __device__ char* norm_weight() const { return column(call_.columns); }

  const NarrowCall& call_;
  const int batch_, warp_, m_, first_input_, first_byte_, step_;
  Fp4Octet fp4_[kFp4InFlight];
};

}  // namespace decodeops::gemv
