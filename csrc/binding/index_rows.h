// Turns a checked matrix of indices into a view, as the functions of to_views.h do.
#pragma once

#include "binding/to_views.h"
#include "core/index_rows.h"

namespace decodeops::binding {

inline IndexRows index_rows(Tensor& tensor) {
  if (!tensor) return {};
  const Indices dense_rows = indices(tensor);
  return {dense_rows, tensor.stride(0)};
}

}  // namespace decodeops::binding
