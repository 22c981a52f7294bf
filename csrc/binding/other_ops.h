// Calls another op, torch's or this library's, from the body of one.
#pragma once

#include <array>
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

// torch's C interface says only that a call failed. To tell whether memory ran out, this asks for what the
// call needed: `bytes`, and cuBLAS's workspace.
[[noreturn]] inline void explain_failure(const Call& call, const char* what, int64_t bytes) {
  constexpr int64_t kWorkspaceBytes = 64 << 20;
  const Label label = call.label(what);
  Tensor::allocate({bytes + kWorkspaceBytes}, Type::u8, call.device(), label);
  fail(label.op, ": ", what, " failed on ", call.device());
}

// The op takes over the arguments, of which there are at least kResults. `bytes` is the size of its results.
template <size_t kResults>
std::array<Tensor, kResults> dispatch(const Call& call, const char* op, int64_t bytes,
                                      std::vector<StableIValue> stack) {
  if (torch_call_dispatcher(op, "", stack.data(), TORCH_ABI_VERSION) != TORCH_SUCCESS) {
    explain_failure(call, op, bytes);
  }
  std::array<Tensor, kResults> results;
  for (size_t i = 0; i < kResults; ++i)
    results[i] = {torch::stable::detail::to<AtenTensorHandle>(stack[i]), call.label("a result")};
  return results;
}

inline Tensor dispatch(const Call& call, const char* op, int64_t bytes, std::vector<StableIValue> stack) {
  return std::move(dispatch<1>(call, op, bytes, std::move(stack))[0]);
}

}  // namespace decodeops::binding
