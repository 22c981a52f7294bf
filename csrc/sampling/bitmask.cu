// apply_token_bitmask: -inf for the logits whose bit is clear.
#include "device/launch.cuh"
#include "device/memory.cuh"
#include "sampling/kernels.h"

namespace decodeops::sampling {
namespace {

constexpr int kThreads = 256;
constexpr int kVectorsPerThread = 2;

template <class Element>
struct alignas(16) Vector {
  static constexpr int kSize = 16 / sizeof(Element);
  Element element[kSize];
};

// The grid is [row or index, piece of the row]. Grammars mostly allow or forbid long runs of tokens, so a
// vector is read only if it has both kinds, and written only if it changes. Vectors lie at 16-byte
// boundaries of memory, so the first may begin before the row, and any may take its bits from two words.
template <class Element>
__global__ void __launch_bounds__(kThreads) bitmask_kernel(const __grid_constant__ BitmaskParams params) {
  constexpr int kSize = Vector<Element>::kSize;
  constexpr uint32_t kWholeVector = (1 << kSize) - 1;
  const DType dtype = params.logits.dtype;
  const Element minus_infinity =
      sizeof(Element) == 4 ? bits_as<uint32_t>(-INFINITY) : pack(-INFINITY, 0, dtype);

  wait_for_prior_kernels();
  let_next_kernel_start();
  const int row = params.indices.data ? load_index(params.indices, blockIdx.x) : blockIdx.x;
  if (row < 0 || row >= params.rows) return;
  Element* logits = reinterpret_cast<Element*>(row_at(params.logits, row));
  const int skew = reinterpret_cast<uintptr_t>(logits) % 16 / sizeof(Element);
  const auto start_of = [&](int i) -> int {
    return ((blockIdx.y * kVectorsPerThread + i) * kThreads + threadIdx.x) * kSize - skew;
  };
  const auto is_in_row = [&](uint32_t token) { return token < static_cast<uint32_t>(params.columns); };
  const auto is_whole = [&](int i) { return start_of(i) >= 0 && start_of(i) + kSize <= params.columns; };
  const auto word_of = [&](int token) {
    return is_in_row(token) ? element_at(params.bitmask, row, token / 32) : ~0u;
  };

  uint2 allowed[kVectorsPerThread];
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    const int start = start_of(i);
    allowed[i] = {word_of(start), (start & 31) + kSize > 32 ? word_of((start | 31) + 1) : ~0u};
  }
  uint32_t forbidden[kVectorsPerThread];
  Vector<Element> vectors[kVectorsPerThread] = {};
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    forbidden[i] = ~bits_as<uint64_t>(allowed[i]) >> (start_of(i) & 31) & kWholeVector;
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
        if (forbidden[i] >> j & 1 && is_in_row(start_of(i) + j)) logits[start_of(i) + j] = minus_infinity;
      }
    }
  }
}

template <class Element>
void launch_for(const BitmaskParams& params, const Gpu& gpu) {
  constexpr int kSize = Vector<Element>::kSize;
  const int most_skew = is_aligned(params.logits) ? 0 : kSize - 1;
  const int pieces = ceil_div(params.columns + most_skew, kThreads * kVectorsPerThread * kSize);
  launch<bitmask_kernel<Element>>(gpu, {dim3(params.masked_rows, pieces), kThreads}, params);
}

}  // namespace

void apply_token_bitmask(const BitmaskParams& params, const Gpu& gpu) {
  params.logits.dtype == DType::f32 ? launch_for<uint32_t>(params, gpu) : launch_for<uint16_t>(params, gpu);
}

}  // namespace decodeops::sampling
