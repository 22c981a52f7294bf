// Turns what is known at run time into template arguments.
#pragma once

#include <type_traits>

#include "core/views.h"

namespace decodeops {

// Makes an input's dtype a constant. Behind a branch on it, each load would wait for the one before.
template <class Launch>
void with_float_type(DType dtype, Launch launch) {
  if (dtype == DType::f32) return launch(std::integral_constant<DType, DType::f32>());
  if (dtype == DType::f16) return launch(std::integral_constant<DType, DType::f16>());
  launch(std::integral_constant<DType, DType::bf16>());
}

}  // namespace decodeops
