// Host model of csrc/core/cublas.cu.
#include "core/cublas.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <numeric>
#include <stdexcept>
#include <vector>

namespace decodeops::cublas {
namespace {

template <class T>
std::vector<float> widened(const Rows<1>& matrix, int rows, int columns) {
  if (matrix.stride[0] < columns) throw std::runtime_error("emulator: cuBLAS takes no rows that overlap");
  std::vector<float> values;
  for (int row = 0; row < rows; ++row) {
    const T* first = static_cast<const T*>(matrix.data) + row * matrix.stride[0];
    values.insert(values.end(), first, first + columns);
  }
  return values;
}

template <class T>
void multiply_as(const Linear& p) {
  const std::vector<float> x = widened<T>(p.x, p.m, p.k), weight = widened<T>(p.weight, p.n, p.k);
  for (int64_t m = 0; m < p.m; ++m) {
    for (int64_t n = 0; n < p.n; ++n) {
      const double bias = p.bias ? static_cast<float>(static_cast<const T*>(p.bias)[n]) : 0;
      const float* row = &x[m * p.k];
      const double sum = std::inner_product(row, row + p.k, &weight[n * p.k], bias);
      static_cast<T*>(p.out)[m * p.n + n] = T(static_cast<float>(sum));
    }
  }
}

}  // namespace

void multiply(const Linear& linear, void*, const Gpu&) {
  linear.x.dtype == DType::f16 ? multiply_as<__half>(linear) : multiply_as<__nv_bfloat16>(linear);
}

}  // namespace decodeops::cublas
