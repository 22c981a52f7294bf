// Checks and views of weight matrices, for every family that reads them.
#pragma once

#include "binding/call.h"
#include "core/views.h"

namespace decodeops::binding {

constexpr int kMaxMatrixSize = 1 << 24;  // Bounds N and K
constexpr int kInt4PerWord = 8;
constexpr int kFp4PerByte = 2;
constexpr int kFp4PerScale = 16, kMxfp4PerScale = 32;

// Of L matrices [N, K].
struct WeightShape {
  int batches = 1;
  int n = 0;
  int k = 0;
  int group_size = 0;  // Of 4-bit weights: the inputs that share a scale, at most K
};

// Each checks the arguments that make up a weight. All ops give them the same names.
WeightShape check_16_bit_weight(Call& call);  // weight
WeightShape check_8_bit_weight(Call& call);   // weight
WeightShape check_int4_weight(Call& call);    // weight, scales, zeros, group_size, x_perm
WeightShape check_fp4_weight(Call& call);     // weight, weight_scales, alpha

// Parts of those, for a weight of either rank.
WeightShape check_sizes(const Tensor& weight, int per_element, const char* layout);
// Returns the group size.
int check_groups(Call& call, const Tensor& weight, const Tensor& scales, const WeightShape& shape);
// Likewise. The scales' dtype tells NVFP4 from MXFP4.
int check_fp4_scales(const Tensor& weight, const Tensor& scales, const WeightShape& shape);
void check_alpha(const Tensor& alpha, const WeightShape& shape);

// For a weight of [N, ...] or [L, N, ...], or the scales of an FP4 one. Strides count bytes.
Strided<const uint8_t, 2> row_starts(const Tensor& tensor);

// For what broadcasts to [L, N].
Strided<const float, 2> per_row(const Tensor& alpha);

}  // namespace decodeops::binding
