// rmsnorm and fused_add_rmsnorm. A block takes a row. Its shape follows from the row's length alone, so the
// order of the sum, and with it the result, is the same in any batch.
#include <algorithm>

#include "core/dispatch.h"
#include "device/block.cuh"
#include "device/launch.cuh"
#include "device/pending_octet.cuh"
#include "norm/kernels.h"

namespace decodeops::norm {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kThreadOctets = 2;
constexpr int kLineBytes = 128;

struct Arguments : RmsnormParams {
  float one_over_columns = 0;
  int tiles = 1;  // A tile is the part of a row that the block holds at once
  int rows_ahead = 0;
};

// How a thread reaches its octets of a row that is a whole number of them.
struct ByVectors {
  using Pending = PendingOctet;

  __device__ static void fetch(Pending& pending, const void* row, int octet, DType dtype, int columns) {
    if (8 * octet < columns) pending.fetch(row, octet, dtype);
  }

  __device__ static void store(void* row, int octet, DType dtype, int columns, const Octet& x) {
    if (8 * octet < columns) store_octet(row, octet, dtype, x);
  }
};

// In any other row an octet's elements are a warp apart, so loads and stores coalesce at any alignment.
// Where a thread has many loads and stores, kBranches spares all but a row's last warp their bounds checks.
template <bool kBranches>
struct ByElements {
  struct Pending {
    uint32_t bits[8] = {};

    __device__ Octet get(DType dtype) const {
      Octet x;
#pragma unroll
      for (int j = 0; j < 8; ++j)
        x[j] = dtype == DType::f32 ? bits_as<float>(bits[j]) : unpack(bits[j], dtype).x;
      return x;
    }

    __device__ uint32_t trace() const {
      return bits[0] ^ bits[1] ^ bits[2] ^ bits[3] ^ bits[4] ^ bits[5] ^ bits[6] ^ bits[7];
    }
  };

  // Calls visit(j, its offset in bytes) for each element in the row.
  template <class Visit>
  __device__ static void for_each(int octet, DType dtype, int columns, Visit visit) {
    const int warp_first = 8 * (octet - lane_id()), first = warp_first + lane_id();
    const auto visit_within = [&](int remaining) {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        if (j * kWarpSize < remaining) visit(j, (int64_t{first} + j * kWarpSize) * bytes_of(dtype));
      }
    };
    constexpr int kWarpElements = 8 * kWarpSize;
    kBranches&& warp_first + kWarpElements <= columns ? visit_within(kWarpElements)
                                                      : visit_within(columns - first);
  }

  __device__ static void fetch(Pending& pending, const char* row, int octet, DType dtype, int columns) {
    for_each(octet, dtype, columns, [&](int j, int64_t offset) {
      pending.bits[j] = dtype == DType::f32 ? at<uint32_t>(row + offset) : at<uint16_t>(row + offset);
    });
  }

  __device__ static void store(char* row, int octet, DType dtype, int columns, const Octet& x) {
    for_each(octet, dtype, columns,
             [&](int j, int64_t offset) { store_float(row + offset, 0, dtype, x[j]); });
  }
};

template <DType kDType>
__device__ inline Octet rounded(const Octet& x) {
  return kDType == DType::f32 ? x : unpack_octet(pack_octet(x, kDType), kDType);
}

__device__ inline void prefetch_row(const void* row, int bytes) {
#pragma unroll 1
  for (int byte = threadIdx.x * kLineBytes; byte < bytes; byte += blockDim.x * kLineBytes)
    prefetch_line(static_cast<const char*>(row) + byte);
}

// The first tile stays in registers, so a row of one tile takes one trip to memory. Others are read twice.
template <DType kDType, DType kWeight, bool kAdds, class Access, bool kMayBeLong>
__global__ void __launch_bounds__(kMaxThreads) rmsnorm_kernel(const __grid_constant__ Arguments params) {
  using Pending = typename Access::Pending[kThreadOctets];
  warm_parameters(params);
  const char* x_row = typed_row_at<kDType>(params.x, blockIdx.x);
  char* residual_row = typed_row_at<kDType>(params.residual, blockIdx.x);
  char* out_row = typed_row_at<kDType>(params.out, blockIdx.x);
  const auto* weight_row = static_cast<const char*>(params.weight.data);
  const int tiles = kMayBeLong ? params.tiles : 1;
  const auto octet = [](int tile, int i) -> int {
    return (tile * kThreadOctets + i) * blockDim.x + threadIdx.x;
  };
  const auto fetch = [&](Pending& pending, const char* row, int tile, DType dtype) {
#pragma unroll
    for (int i = 0; i < kThreadOctets; ++i)
      Access::fetch(pending[i], row, octet(tile, i), dtype, params.columns);
  };

  Octet values[kThreadOctets];
  float squares = 0;
  const auto add = [&](const Pending& x, const Pending& residual) {
#pragma unroll
    for (int i = 0; i < kThreadOctets; ++i) {
      values[i] = x[i].get(kDType);
      const Octet addend = residual[i].get(kDType);
#pragma unroll
      for (int j = 0; kAdds && j < 8; ++j) values[i][j] += addend[j];
    }
  };
  const auto store_and_square = [&](int tile) {
#pragma unroll
    for (int i = 0; i < kThreadOctets; ++i) {
      if constexpr (kAdds) {
        Access::store(residual_row, octet(tile, i), kDType, params.columns, values[i]);
        values[i] = rounded<kDType>(values[i]);
      }
#pragma unroll
      for (int j = 0; j < 8; ++j) squares = fmaf(values[i][j], values[i][j], squares);
    }
  };
  const auto weigh = [&](const Pending& weights) {
#pragma unroll
    for (int i = 0; i < kThreadOctets; ++i) {
      const Octet weight = weights[i].get(kWeight);
#pragma unroll
      for (int j = 0; j < 8; ++j) values[i][j] *= weight[j] + params.weight_offset;
    }
  };
  const auto write = [&](int tile, float scale) {
#pragma unroll
    for (int i = 0; i < kThreadOctets; ++i) {
#pragma unroll
      for (int j = 0; j < 8; ++j) values[i][j] *= scale;
      Access::store(out_row, octet(tile, i), kDType, params.columns, values[i]);
    }
  };

  wait_for_prior_kernels();
  let_next_kernel_start();
  if constexpr (kMayBeLong) {
    // A long row's tiles are read one after another, so all but the first should come from L2. Loads of
    // single elements keep too few bytes in flight, so a short row fetches one that a later block will read.
    const int64_t row = blockIdx.x + int64_t{tiles > 1 ? 0 : params.rows_ahead};
    if (row < params.rows) {
      prefetch_row(typed_row_at<kDType>(params.x, row), params.columns * bytes_of(kDType));
      if (kAdds) prefetch_row(typed_row_at<kDType>(params.residual, row), params.columns * bytes_of(kDType));
    }
    if (blockIdx.x == 0) prefetch_row(weight_row, params.columns * bytes_of(kWeight));
  }

#pragma unroll 1
  for (int tile = tiles - 1; tile > 0; --tile) {
    Pending x, residual;
    fetch(x, x_row, tile, kDType);
    if (kAdds) fetch(residual, residual_row, tile, kDType);
    add(x, residual);
    store_and_square(tile);
  }

  // Single elements take a register each, and three tensors' worth would not fit.
  constexpr bool kFetchesAllAtOnce = std::is_same_v<Access, ByVectors> || !kAdds;
  Pending x, residual, weights;
  fetch(x, x_row, 0, kDType);
  if (kAdds) fetch(residual, residual_row, 0, kDType);
  if (kFetchesAllAtOnce) fetch(weights, weight_row, 0, kWeight);
  if (kAdds || std::is_same_v<Access, ByVectors>) wait_for_all(x, residual, weights);
  add(x, residual);
  if (!kFetchesAllAtOnce) fetch(weights, weight_row, 0, kWeight);
  store_and_square(0);
  if (kFetchesAllAtOnce) weigh(weights);

  squares = reduce_block(squares, 0.0f, dynamic_shared(), [](float part) { return sum_lanes(part); });
  const float scale = rsqrtf(fmaf(squares, params.one_over_columns, params.eps));
  if (!kFetchesAllAtOnce) weigh(weights);
  write(0, scale);

#pragma unroll 1
  for (int tile = 1; tile < tiles; ++tile) {
    Pending sums, tile_weights;
    fetch(sums, kAdds ? residual_row : x_row, tile, kDType);
    fetch(tile_weights, weight_row, tile, kWeight);
#pragma unroll
    for (int i = 0; i < kThreadOctets; ++i) values[i] = sums[i].get(kDType);
    weigh(tile_weights);
    write(tile, scale);
  }
}

template <DType kDType, DType kWeight, bool kAdds>
void launch_for(const RmsnormParams& params, const Gpu& gpu) {
  constexpr int kThreadElements = 8 * kThreadOctets;
  const int tiles = ceil_div(params.columns, kMaxThreads * kThreadElements);
  const int threads = round_up(ceil_div(params.columns, tiles * kThreadElements), kWarpSize);
  const Arguments arguments = {params, 1.0f / params.columns, tiles, gpu.device.multiprocessors / 2};
  const LaunchShape shape = {dim3(params.rows), threads, kWarpSize * sizeof(float)};
  if (params.columns % 8 != 0)
    return launch<rmsnorm_kernel<kDType, kWeight, kAdds, ByElements<kAdds>, true>>(gpu, shape, arguments);
  if (tiles > 1)
    return launch<rmsnorm_kernel<kDType, kWeight, kAdds, ByVectors, true>>(gpu, shape, arguments);
  launch<rmsnorm_kernel<kDType, kWeight, kAdds, ByVectors, false>>(gpu, shape, arguments);
}

}  // namespace

void rmsnorm(const RmsnormParams& params, const Gpu& gpu) {
  with_float_type(params.x.dtype, [&](auto dtype) {
    with_float_type(params.weight.dtype, [&](auto weight) {
      constexpr DType kDType = decltype(dtype)::value, kWeight = decltype(weight)::value;
      params.residual.data ? launch_for<kDType, kWeight, true>(params, gpu)
                           : launch_for<kDType, kWeight, false>(params, gpu);
    });
  });
}

}  // namespace decodeops::norm
