// With many rows of x a product is bound by arithmetic, where cuBLAS is the faster, even
// after paying to dequantise the weights.
#pragma once

#include "binding/call.h"
#include "gemv/kernels.h"

namespace decodeops::gemv {

constexpr int kMost16BitRows = 16;
constexpr int kMost8BitRows = 64;  // Where torch can multiply the bytes themselves
constexpr int kMostWidened8BitRows = 256;
constexpr int kMost4BitRows = 384;

// Whether the call has more than `most_rows`, and asks for nothing that cuBLAS's product lacks.
bool suits_16_bit_gemm(binding::Call& call, const Problem& problem, int most_rows);

// Whether torch has a product of the call's 8-bit operands, and the call has enough rows for it.
bool suits_torch_in_8_bits(binding::Call& call, const Problem& problem);
void multiply_bytes_by_torch(binding::Call& call, const Problem& problem);

// Replaces an 8-bit x, in the call and in the problem, by its values in bf16.
void dequantize_x(binding::Call& call, Problem& problem);

// The call's weights, in x's dtype.
binding::Tensor dequantized_bytes(binding::Call& call, const Problem& problem);  // In bf16
binding::Tensor dequantized_int4(binding::Call& call, const Problem& problem);
binding::Tensor dequantized_fp4(binding::Call& call, const Problem& problem);

// The call's x after its norm, by the rmsnorm op. It also serves the kernels that cannot apply one.
binding::Tensor normalized_x(binding::Call& call);

// Takes x and the bias from the call.
void multiply_by_cublas(binding::Call& call, const Problem& problem, const binding::Tensor& weight);

}  // namespace decodeops::gemv
