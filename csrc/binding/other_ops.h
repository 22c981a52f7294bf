// Calls another op, torch's or this library's, from the body of one.
#pragma once

#include <optional>
#include <vector>

#include "binding/call.h"

#define DECODEOPS_QUOTE(text) #text
#define DECODEOPS_QUALIFY(space, op) DECODEOPS_QUOTE(space) "::" op

namespace decodeops::binding {

// A tensor as an argument of type `Tensor`, and of type `Tensor?`.

inline StableIValue required(const Tensor& tensor) {
  return torch::stable::detail::from(tensor.new_handle());
}

inline StableIValue optional(const Tensor& tensor) {
  return torch::stable::detail::from(tensor ? std::optional(required(tensor)) : std::nullopt);
}

// The op takes over the arguments.
inline Tensor dispatch(const Call& call, const char* op, const char* overload,
                       std::vector<StableIValue> stack) {
  const Label label = call.label("a result");
  if (torch_call_dispatcher(op, overload, stack.data(), TORCH_ABI_VERSION) != TORCH_SUCCESS) {
    fail(label.op, ": ", op, " failed, perhaps for lack of memory");
  }
  return {torch::stable::detail::to<AtenTensorHandle>(stack[0]), label};
}

}  // namespace decodeops::binding
