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

struct Int4Scales {
  Strided<const void, 2> scales;   // [N, groups]; rows are dense, here and in `zeros`
  DType dtype = DType::f32;        // Of `scales`
  Strided<const int8_t, 2> zeros;  // [N, groups]; optional
  int group_size = 0;              // A multiple of 32
};

struct Fp4Scales {
  Strided<const uint8_t, 2> scales;  // Where row [l, n] of K / 16 e4m3 starts; dense and 4-byte aligned
};

// These return false, having launched nothing, if the kernel that suits the problem cannot apply its norm.
bool gemv_int4(const Problem& problem, const Int4Scales& scales, const Gpu& gpu);
bool fp4_gemv(const Problem& problem, const Fp4Scales& scales, const Gpu& gpu);
bool scaled_gemv(const Problem& problem, DType weight_type, const Gpu& gpu);
bool gemv(const Problem& problem, const Gpu& gpu);  // The weights have x's dtype, fp16 or bf16

// The rest go around torch's matrix product.

struct ByteMatrix {
  int rows = 0, columns = 0;
  Strided<const uint8_t, 1> bytes;  // Where a row starts; rows are dense and 16-byte aligned
  DType type = DType::e4m3;
  Strided<const float, 2> scales;  // [rows / rows_per_scale, columns / 128]
  int rows_per_scale = 1;
  void* out = nullptr;  // Contiguous bf16
};

void dequantize_bytes(const ByteMatrix& matrix, const Gpu& gpu);

// Makes some rows of the output from their unscaled sums, which are contiguous: int32 for an INT8 x, and
// otherwise fp32. N is a multiple of 8, and the scales are for whole rows.
void scale_sums(const Problem& problem, const void* sums, int first_m, int rows, const Gpu& gpu);

}  // namespace decodeops::gemv
