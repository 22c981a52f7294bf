// Parameters and launchers of the quantize family. Launchers are never called with only empty outputs.
// K is a multiple of 32 in the 4-bit formats, and the rows of packed codes and of floats are 16-byte aligned.
#pragma once

#include "core/gpu.h"
#include "core/views.h"

namespace decodeops::quantize {

struct DequantizeInt4Params {
  int n = 0;
  int k = 0;
  int group_size = 0;                // A multiple of 32
  Strided<const uint8_t, 2> weight;  // Where row [0, n] starts
  Rows<1> scales;                    // [N, groups]; aligned only to an element
  Strided<const int8_t, 2> zeros;    // [N, groups]; optional
  Indices x_perm;                    // [K]: weight column k goes to column x_perm[k]; optional
  Rows<1> out;                       // [N, K]
};

struct DequantizeFp4Params {
  int batches = 1;  // L
  int n = 0;
  int k = 0;
  Strided<const uint8_t, 2> weight;  // Where row [l, n] starts
  Strided<const uint8_t, 3> scales;  // e4m3 [L, N, K / 16], or E8M0 [L, N, K / 32]
  bool has_e8m0_scales = false;
  Strided<const float, 2> alpha;  // [L, N]; optional
  Rows<2> out;                    // [L, N, K]
};

struct QuantizeFp4Params {
  int m = 0;
  int k = 0;
  Rows<1> x;                            // [M, K]
  const float* global_scale = nullptr;  // Optional
  uint32_t* codes = nullptr;            // Eight to a word, contiguous [M, K / 8]
  uint8_t* scales = nullptr;            // e4m3, contiguous [M, K / 16]
};

// To e4m3 or int8. K and `group_size` are multiples of 8.
struct QuantizeBytesParams {
  int m = 0;
  int k = 0;
  int group_size = 0;            // At most K, or 0 for one scale in all
  Rows<1> x;                     // [M, K]
  const float* scale = nullptr;  // That one scale, if it is not to be found; optional
  void* codes = nullptr;         // Contiguous [M, K]
  float* scales = nullptr;       // Contiguous [M, groups], or [1]
  bool is_int8 = false;
  bool power_of_two = false;
};

void dequantize_int4(const DequantizeInt4Params& params, const Gpu& gpu);
void dequantize_fp4(const DequantizeFp4Params& params, const Gpu& gpu);
void quantize_fp4(const QuantizeFp4Params& params, const Gpu& gpu);
void quantize_bytes(const QuantizeBytesParams& params, const Gpu& gpu);

}  // namespace decodeops::quantize
