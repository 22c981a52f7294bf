// How the 8-bit quantisers deal out a matrix. Rows are cut into spans, and a team of threads keeps a span in
// registers, so that finding its scale and encoding it take one trip to memory.
#pragma once

#include <climits>

#include "core/error.h"
#include "device/pending_octet.cuh"
#include "device/scaling.cuh"

namespace decodeops::quantize {

constexpr int kOctets = 4;  // That a thread holds

// What one thread of a team sees of its span: the octets first, first + step and so on, before `end`.
struct Share {
  int row, first, step, end;

  __device__ int octet(int i) const { return first + i * step; }
  __device__ bool has(int i) const { return octet(i) < end; }
};

class Spans {
 public:
  Spans(int rows, int row_octets, int span_octets)
      : per_row_(ceil_div(row_octets, span_octets)), row_octets_(row_octets), span_octets_(span_octets) {
    const int64_t count = int64_t{rows} * per_row_.value;
    if (count > INT_MAX) fail("decodeops: ", rows, " rows of ", per_row_.value, " spans do not fit a grid");
    count_ = static_cast<uint32_t>(count);
  }

  __host__ __device__ uint32_t count() const { return count_; }

  // Empty past the last span.
  __device__ Share share(uint32_t span, int member, int team_size) const {
    if (span >= count_) return {0, 0, 1, 0};
    const int row = per_row_.divide(span), start = (span - row * per_row_.value) * span_octets_;
    return {row, start + member, team_size, min(start + span_octets_, row_octets_)};
  }

 private:
  Divisor per_row_;
  int row_octets_, span_octets_;
  uint32_t count_;
};

// The first kOctets of a share, with zeros for those that it lacks.
template <DType kDType>
class Held {
 public:
  __device__ Held(const char* row, const Share& share) {
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      if (share.has(i)) octets_[i].fetch(row, share.octet(i), kDType);
    }
  }

  __device__ Octet operator[](int i) const { return octets_[i].get(kDType); }

  __device__ uint32_t largest() const {
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < kOctets; ++i) largest = max(largest, largest_magnitude((*this)[i]));
    return largest;
  }

 private:
  PendingOctet octets_[kOctets];
};

}  // namespace decodeops::quantize
