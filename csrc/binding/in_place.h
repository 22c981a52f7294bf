// Lets a kernel update a tensor of any layout.
#pragma once

#include "binding/tensor.h"

namespace decodeops::binding {

// A second handle on a written tensor, which the functions of to_views.h are free to replace with a copy.
inline Tensor working_view(const Tensor& tensor) {
  return tensor ? Tensor(tensor.new_handle(), tensor.label()) : Tensor();
}

// Call it after the launch.
inline void write_back(const Tensor& tensor, const Tensor& working) {
  if (working.data() != tensor.data()) tensor.copy_from(working);
}

}  // namespace decodeops::binding
