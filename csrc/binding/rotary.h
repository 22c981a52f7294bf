// Checks and views of the arguments cos_sin and positions, for every family that rotates heads.
#pragma once

#include "binding/checks.h"
#include "binding/to_views.h"

namespace decodeops::binding {

inline void check_angles(Call& call, int64_t tokens, int head_size) {
  const Tensor &cos_sin = call.tensor("cos_sin"), &positions = call.tensor("positions");
  expect_float(cos_sin);
  expect_rank(cos_sin, 2, "[max_positions, R]");
  expect_count(cos_sin, "positions", cos_sin.size(0), 0, kMaxInt);
  const int64_t width = cos_sin.size(1);
  if (width == 0 || width % 2 != 0 || width > head_size) {
    cos_sin.label().must_be("of shape [max_positions, R] with R even, from 2 to the head size of ", head_size,
                            ", got ", cos_sin.shape());
  }
  expect_indices(positions);
  expect_shape(positions, {tokens}, "[tokens]");
}

// A width that is a multiple of `vector_width` is read in vectors.
template <class Rotation>
Rotation rotation(Call& call, int vector_width, bool interleaved = false) {
  Tensor& cos_sin = call.tensor("cos_sin");
  const int width = static_cast<int>(cos_sin.size(1));
  align_rows(cos_sin, width % vector_width == 0 ? kVectorBytes : 1);
  return {rows<1>(cos_sin), indices(call.tensor("positions")), static_cast<int>(cos_sin.size(0)), width,
          interleaved};
}

}  // namespace decodeops::binding
