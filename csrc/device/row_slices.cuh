// A grid that gives each row a few blocks.
#pragma once

#include <climits>

#include "core/error.h"
#include "device/launch.cuh"
#include "device/math.cuh"

namespace decodeops {

// A row's blocks are neighbours, so memory is swept once and in order. A second grid dimension could not do
// that: only the first, which varies fastest, is long enough for the rows.
class RowSlices {
 public:
  explicit RowSlices(int per_row) : per_row_(per_row) {}

  dim3 grid(int64_t rows) const {
    const int64_t blocks = rows * per_row_.value;
    if (blocks > INT_MAX) fail("decodeops: ", rows, " rows of ", per_row_.value, " blocks do not fit a grid");
    return dim3(static_cast<uint32_t>(blocks));
  }

  __device__ int row() const { return per_row_.divide(blockIdx.x); }
  __device__ int slice() const { return blockIdx.x - row() * per_row_.value; }

 private:
  Divisor per_row_;
};

}  // namespace decodeops
