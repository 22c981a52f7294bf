// apply_token_bitmask: -inf for the logits whose bit is clear.
#include "device/launch.cuh"
#include "device/memory.cuh"
#include "sampling/kernels.h"

namespace decodeops::sampling {
namespace {

constexpr int kThreads = 256;
constexpr int kVectorsPerThread = 2;

struct BitmaskCall : BitmaskParams {
  bool has_aligned_rows = false;
};

template <class Element>
struct alignas(16) Vector {
  static constexpr int kSize = 16 / sizeof(Element);
  Element element[kSize];
};

// The grid is [row or index, piece of the row]. Grammars mostly allow or forbid long runs of tokens, so a
// vector is read only if it has both kinds, and written only if it changes.
template <class Element>
__global__ void __launch_bounds__(kThreads) bitmask_kernel(const __grid_constant__ BitmaskCall call) {
  constexpr int kSize = Vector<Element>::kSize;
  constexpr uint32_t kWholeVector = (1 << kSize) - 1;
  const DType dtype = call.logits.dtype;
  const Element minus_infinity =
      sizeof(Element) == 4 ? bits_as<uint32_t>(-INFINITY) : pack(-INFINITY, 0, dtype);
  const auto start_of = [](int i) -> int {
    return ((blockIdx.y * kVectorsPerThread + i) * kThreads + threadIdx.x) * kSize;
  };
  const auto is_whole = [&](int i) { return call.has_aligned_rows && start_of(i) + kSize <= call.columns; };

  wait_for_prior_kernels();
  let_next_kernel_start();
  const int row = call.indices.data ? load_index(call.indices, blockIdx.x) : blockIdx.x;
  if (row < 0 || row >= call.rows) return;
  Element* logits = reinterpret_cast<Element*>(row_at(call.logits, row));

  uint32_t forbidden[kVectorsPerThread];
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    forbidden[i] = start_of(i) < call.columns ? element_at(call.bitmask, row, start_of(i) / 32) : ~0u;
  }
  Vector<Element> vectors[kVectorsPerThread] = {};
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    forbidden[i] = ~forbidden[i] >> start_of(i) % 32 & kWholeVector;
    if (is_whole(i) && forbidden[i] != 0 && forbidden[i] != kWholeVector) {
      vectors[i] = bits_as<Vector<Element>>(at<uint4>(logits + start_of(i)));
    }
  }
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    if (forbidden[i] == 0) continue;
    if (is_whole(i)) {
#pragma unroll
      for (int j = 0; j < kSize; ++j) {
        if (forbidden[i] >> j & 1) vectors[i].element[j] = minus_infinity;
      }
      at<uint4>(logits + start_of(i)) = bits_as<uint4>(vectors[i]);
    } else {
#pragma unroll
      for (int j = 0; j < kSize; ++j) {
        if (forbidden[i] >> j & 1 && start_of(i) + j < call.columns) logits[start_of(i) + j] = minus_infinity;
      }
    }
  }
}

template <class Element>
void launch_for(const BitmaskCall& call, const Gpu& gpu) {
  const int pieces = ceil_div(call.columns, kThreads * kVectorsPerThread * Vector<Element>::kSize);
  launch<bitmask_kernel<Element>>(gpu, {dim3(call.masked_rows, pieces), kThreads}, call);
}

}  // namespace

void apply_token_bitmask(const BitmaskParams& params, const Gpu& gpu) {
  const BitmaskCall call = {params, is_aligned(params.logits)};
  params.logits.dtype == DType::f32 ? launch_for<uint32_t>(call, gpu) : launch_for<uint16_t>(call, gpu);
}

}  // namespace decodeops::sampling
