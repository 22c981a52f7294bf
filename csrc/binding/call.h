// One call of an op. The op's body reads its arguments from here and checks them. If the call
// `runs_kernels`, the body then asks for its outputs and launches them. Otherwise it has done its part.
#pragma once

#include <array>
#include <bitset>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "binding/backend.h"
#include "binding/schema.h"
#include "binding/tensor.h"
#include "core/gpu.h"

namespace decodeops::binding {

class Call {
 public:
  // Takes over the arguments on the stack, and checks what every op asks: that the tensors share a device,
  // and that no element which it writes shares memory with any other.
  Call(const Schema& schema, StableIValue* stack);

  // Arguments, by their names in the schema.
  Tensor& tensor(std::string_view name) { return arguments_[position_of(name)].tensor; }
  const std::vector<Tensor>& tensors(std::string_view name) const {
    return arguments_[position_of(name)].list;
  }
  bool flag(std::string_view name) const { return *scalar<bool>(name); }
  std::optional<int64_t> integer(std::string_view name) const { return scalar<int64_t>(name); }
  std::optional<double> real(std::string_view name) const { return scalar<double>(name); }
  std::optional<Type> dtype(std::string_view name) const;
  const std::optional<std::string>& text(std::string_view name) const {
    return arguments_[position_of(name)].text;
  }
  Label label(std::string_view name) const { return {schema_.name, name}; }

  // Where the caller of an out form wants a result. None in a functional form.
  const Tensor& destination(size_t result) const;

  Device device() const { return device_; }
  bool runs_kernels() const { return backend::runs_kernels(device_); }

  // The tensor in which a kernel is to write a result: a new one, or an out form's destination, even None.
  // A destination that overlaps an input, or is not `directly_writable`, is filled from a new tensor
  // afterwards.
  const Tensor& output(size_t result, Dims shape, Type type, bool directly_writable = true);

  // For a functional form whose result another op has made.
  void set_result(size_t result, Tensor tensor) { results_[result] = std::move(tensor); }

  // Makes the tensors' device current until the call ends.
  Gpu gpu();

  // Moves the results to the stack, or copies them to their destinations.
  void finish(StableIValue* stack);

 private:
  struct Argument {
    Tensor tensor;
    std::vector<Tensor> list;
    std::optional<std::string> text;
    std::optional<StableIValue> word;  // Any other kind of value
  };

  size_t position_of(std::string_view name) const { return schema_.position_of(name); }
  Device common_device() const;
  Device first_gpu_or_host() const;
  void check_written();

  template <class T>
  std::optional<T> scalar(std::string_view name) const {
    const std::optional<StableIValue>& word = arguments_[position_of(name)].word;
    return word ? std::optional(torch::stable::detail::to<T>(*word)) : std::nullopt;
  }

  const Schema& schema_;
  Device device_;
  std::optional<backend::Context> context_;
  std::array<Argument, kMaxParameters> arguments_;
  std::array<Tensor, kMaxResults> results_;
  std::bitset<kMaxResults> overlaps_input_;  // For each destination
  Tensor scratch_;
};

}  // namespace decodeops::binding
