// Parameters and launchers of the GEMV family. Launchers are never called with an empty output.
#pragma once

#include "core/gpu.h"
#include "core/views.h"

namespace decodeops::gemv {

constexpr int kScaleBlock = 128;  // The inputs, and the weight rows, that share a block scale

// The scales of 8-bit operands, other than those for whole rows of weights. Each is optional, and a stride of
// 0 repeats a value.
struct ByteOperands {
  Strided<const float, 3> block_scales;  // [L, N / 128, K / 128]
  Strided<const float, 3> x_scales;      // [L, M, K / 128]. Under INT4 they do not change along K

  bool changes_along_k() const { return block_scales.stride[2] != 0 || x_scales.stride[2] != 0; }
};

// out[l, m, n] = alpha[l, n] * sum over k of x[l, m, k] * w[l, n, k] + bias[l, n]
struct Problem {
  int batches = 1;  // L
  int m = 0;
  int n = 0;
  int k = 0;  // Not 0, and a whole number of 16-byte vectors of weights

  Strided<const uint8_t, 2> weight;  // Where row [l, n] starts; rows are dense and 16-byte aligned
  bool constant_weights = false;     // Nothing in flight writes the weights, their scales or their zeros
  bool batch_invariant = false;      // A row's bits must not depend on M
  bool has_head_start = false;       // Set at launch: the kernel before lets this one start early

  Rows<2> x;                           // [L, M, K], or [L, M, K / 2] of e2m1x2; rows 16-byte aligned
  Strided<const uint8_t, 3> x_scales;  // e4m3 [L, M, K / 16], with an e2m1x2 x
  Indices x_perm;                      // [K]: weight column k meets x[x_perm[k]]

  Strided<const float, 2> alpha;  // [L, N]; optional
  Floats bias;                    // [N]; optional
  int64_t bias_batch_stride = 0;
  Rows<2> out;  // [L, M, N]; contiguous and 16-byte aligned

  // The fusions, in the order that they apply. They need L = 1, and the norm a floating-point x.
  Floats norm_weight;  // [K], dense and 16-byte aligned; optional. x is replaced by its RMSNorm
  float norm_eps = 0;
  bool gated = false;  // Outputs 2i and 2i + 1 become one, silu(first) * second, so `out` is [M, N / 2]
  Floats residual;  // Added to `out`, whose shape and dtype it has; rows are whole 16-byte vectors; optional
  int64_t residual_row_stride = 0;

  ByteOperands bytes;

  constexpr bool has_byte_x() const { return is_fp8(x.dtype) || x.dtype == DType::i8; }
};

enum class WeightFormat : uint8_t { plain, bytes, int4, fp4 };

// How to read a Problem's weights.
struct Weights {
  WeightFormat format = WeightFormat::plain;
  DType dtype = DType::e4m3;  // Of 8-bit weights. Plain ones have x's, fp16 or bf16
  // [L, N, groups], with dense rows. FP4's are 4-byte aligned. Under 8-bit weights only experts have their
  // block scales here, as [L, N / 128, groups], and they are optional.
  Rows<2> scales;
  Strided<const int8_t, 2> zeros;  // Of INT4, shaped as `scales`; optional
  int group_size = 0;              // 16 for FP4, and otherwise a multiple of 32
};

// Whether INT4's scales change within 128 inputs, so that it needs spans of 32.
constexpr bool has_short_groups(int group_size, int k) { return group_size % 128 != 0 && group_size < k; }

// docs/gemv-kernel.md explains them.
enum class Kernel { narrow, strips, many_rows, cublas };

// The fastest for a problem. It is cuBLAS only if the caller says that it could take the call.
Kernel choose_kernel(const Problem& problem, const Weights& weights, bool suits_cublas,
                     const DeviceFacts& device);

bool fits_narrow(const Problem& problem, const Weights& weights, const DeviceFacts& device);
void narrow(const Problem& problem, const Weights& weights, const Gpu& gpu);
void strips(const Problem& problem, const Gpu& gpu);  // Up to 16 rows, in the weights' dtype: e4m3 or int8
void many_rows(const Problem& problem, const Weights& weights, const Gpu& gpu);

// The rest goes around cuBLAS.

struct ByteMatrix {
  int rows = 0, columns = 0;
  Strided<const uint8_t, 1> bytes;  // Where a row starts; rows are dense and 16-byte aligned
  DType type = DType::e4m3;
  Strided<const float, 2> scales;  // [rows / rows_per_scale, columns / 128]
  int rows_per_scale = 1;
  void* out = nullptr;  // Contiguous bf16
};

void dequantize_bytes(const ByteMatrix& matrix, const Gpu& gpu);

}  // namespace decodeops::gemv
