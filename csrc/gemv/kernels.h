// Parameters and launchers of the products. Launchers are never called with an empty output.
#pragma once

#include <cmath>

#include "core/gpu.h"
#include "core/views.h"

namespace decodeops::gemv {

constexpr int kScaleBlock = 128;  // The inputs, and the weight rows, that share a block scale
constexpr int kMaxExperts = 1024;

// A float for each weight row, [L, N], or for each choice of expert, [M, top_k]. It is optional.
struct FloatRows {
  Floats row;
  int64_t row_stride = 0;
};

// Of 8-bit weights, [L, N / 128, K / 128]. They are optional.
struct BlockScaleTensor {
  Strided<const uint8_t, 3> entries;  // Strides count bytes
  int entry_bytes = 4;                // Which tells fp32, bf16 and E8M0 apart
};

enum class Activation : uint8_t { none, silu, gelu, gelu_tanh, relu2, swiglu_oai };
enum class Quantization : uint8_t { none, tensor, row, group, group_e8m0 };

// What happens to x before the product, in this order. All but `x_perm` need a floating-point x.
struct Prologue {
  Activation gate = Activation::none;  // A row is 2K long, and becomes activation(first half) * second half
  // x may be quantised to the weights' dtype. For `tensor` the scale is the Problem's one `x_scales`.
  Quantization quantization = Quantization::none;
  float norm_eps = 0;
  Floats norm_weight;  // [K], dense and 16-byte aligned; optional. x is replaced by its RMSNorm
  Indices x_perm;      // [K]: weight column k meets x[x_perm[k]]
  Strided<const uint8_t, 3> fp4_scales;  // e4m3 [L, M, K / 16], with an e2m1x2 x
};

// What happens to a sum, in this order.
struct Epilogue {
  FloatRows alpha, bias;
  Activation activation = Activation::none;
  // Two weight rows make one output, activation(gate) * up. They are neighbours, or if they are stacked, N /
  // 2 apart.
  bool gated = false, is_stacked = false;
  float gate_limit = INFINITY;  // The most that a gate, or the magnitude of an up, can be
  Floats residual;              // Shaped and typed as `out`, in rows of whole 16-byte vectors; optional
  int64_t residual_row_stride = 0;
  Rows<2> out;  // [L, M, outputs]; contiguous and 16-byte aligned
};

// With experts, L counts them and M the tokens. A pair is a token and one of its choices, numbered
// token * top_k + choice. x is one matrix, with a row for each token or each pair, and `out` has a row for
// each pair. `constant_weights` covers the ids too.
struct Routing {
  Indices ids;  // [pairs]; null without experts
  int top_k = 1;
  int first_expert = 0;
  bool has_x_for_each_pair = false;
  int first_pair = 0;                    // Of this pass. `kept_pairs` counts from the call's first
  Strided<const float, 1> input_scales;  // [L]; optional
  FloatRows weights;  // A token's results are added up under them, so `out` has a row for each token
  // [pairs]; optional. It gets each pair's number, or -1 if its expert is not here: moe_combine's `rows`. The
  // outputs of such pairs then need not be zeros.
  int* kept_pairs = nullptr;

  constexpr void note_pair(int pair, bool is_kept) const {
    if (kept_pairs) kept_pairs[first_pair + pair] = is_kept ? first_pair + pair : -1;
  }
};

// out[l, m, n] = epilogue(sum over k of prologue(x)[l, m, k] * w[l, n, k])
struct Problem {
  int batches = 1;  // L
  int m = 0;
  int n = 0;
  int k = 0;  // Not 0, and a whole number of 16-byte vectors of weights

  Strided<const uint8_t, 2> weight;  // Where row [l, n] starts; rows are dense and 16-byte aligned
  bool constant_weights = false;     // Nothing in flight writes the weights, their scales or their zeros
  bool batch_invariant = false;      // A row's bits must not depend on M

  // Once packed, an fp32 row is three bf16 terms that add up to it, and a fourth of zeros.
  int terms_log2 = 0;
  bool x_is_in_order = false;  // For the many-rows mainloop, it has not been arranged for the format
  bool is_chained = false;     // As in Route
  int x_length = 0;            // K, or more where packing has padded the rows
  Rows<2> x;                   // [L, M, K], or [L, M, K / 2] of e2m1x2; rows are 16-byte aligned
  // [L, M, K / 128], with an 8-bit x. A stride of 0 repeats a value, and under INT4 the last one is 0.
  Strided<const float, 3> x_scales;
  BlockScaleTensor block_scales;

  Prologue prologue;
  Epilogue epilogue;
  Routing routing;

  constexpr bool has_byte_x() const { return is_fp8(x.dtype) || x.dtype == DType::i8; }
  constexpr bool has_experts() const { return routing.ids.data; }
  constexpr int pairs() const { return m * routing.top_k; }
  constexpr int x_matrices() const { return has_experts() ? 1 : batches; }
  constexpr int x_rows() const { return routing.has_x_for_each_pair ? pairs() : m; }
};

enum class WeightFormat : uint8_t { plain, bytes, int4, fp4 };

// How to read a Problem's weights.
struct Weights {
  WeightFormat format = WeightFormat::plain;
  DType dtype = DType::e4m3;  // Of 8-bit weights. Plain ones have x's, fp16 or bf16
  Rows<2> scales;             // Of 4-bit weights: [L, N, groups], with dense rows. FP4's are 2-byte aligned
  Strided<const int8_t, 2> zeros;  // Of INT4, shaped as `scales`; optional
  int group_size = 0;              // 16 for FP4, and otherwise a multiple of 32
};

// Whether INT4's scales change within 128 inputs.
constexpr bool has_short_groups(int group_size, int k) { return group_size % 128 != 0 && group_size < k; }

enum class Kernel { few_rows, many_rows, cublas };

// How a product runs. docs/gemv-kernel.md explains the choices.
struct Route {
  Kernel kernel = Kernel::many_rows;
  DType operand = DType::bf16;  // What the tensor cores multiply
  bool packs_x = false;         // The prologue takes a launch of its own
  bool quantizes_x = false;
  bool combines = false;  // The kernel takes the routing's weights
  bool chains = false;    // The tensor cores add up all of K, for which INT4 weights are rounded to x's dtype
};

// The fastest. It is by cuBLAS only if the caller says that cuBLAS could take the call.
Route choose_route(const Problem& problem, const Weights& weights, bool suits_cublas,
                   const DeviceFacts& device);

// By either mainloop. The routing has weights only if the route combines.
void multiply(const Problem& problem, const Weights& weights, const Route& route, const Gpu& gpu);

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
