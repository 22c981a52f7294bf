#include "binding/call.h"

#include "binding/checks.h"

namespace decodeops::binding {

namespace ivalue = torch::stable::detail;

Call::Call(const Schema& schema, StableIValue* stack) : schema_(schema) {
  // No check comes before everything on the stack has an owner, so that a refused call leaks nothing.
  for (size_t i = 0; i < schema.parameters.size(); ++i) {
    const Parameter& parameter = schema.parameters[i];
    const std::optional<StableIValue> word =
        parameter.is_optional ? ivalue::to<std::optional<StableIValue>>(stack[i]) : stack[i];
    if (parameter.is_list) {
      Label element = label(parameter.name);
      for (const AtenTensorHandle handle : ivalue::to<std::vector<AtenTensorHandle>>(*word)) {
        ++element.position;
        arguments_[i].list.emplace_back(handle, element);
      }
    } else if (word && parameter.is_tensor) {
      arguments_[i].tensor = Tensor(ivalue::to<AtenTensorHandle>(*word), label(parameter.name));
    } else {
      arguments_[i].word = word;
    }
  }

  device_ = schema.spans_devices ? first_gpu_or_host() : common_device();
  check_written();
}

Device Call::common_device() const {
  const Tensor& first_input = arguments_[schema_.destinations].tensor;
  for (size_t i = 0; i < schema_.parameters.size(); ++i) expect_device_of(arguments_[i].tensor, first_input);
  return first_input.device();
}

Device Call::first_gpu_or_host() const {
  for (const Argument& argument : arguments_) {
    if (argument.tensor && argument.tensor.device().is_cuda()) return argument.tensor.device();
    for (const Tensor& tensor : argument.list) {
      if (tensor.device().is_cuda()) return tensor.device();
    }
  }
  return {aoti_torch_device_type_cpu(), -1};
}

void Call::check_written() const {
  for (size_t i = 0; i < schema_.parameters.size(); ++i) {
    if (!schema_.parameters[i].is_written) continue;
    expect_writable(arguments_[i].tensor);
    for (const Tensor& tensor : arguments_[i].list) expect_writable(tensor);
    for (size_t j = 0; j < i; ++j) expect_apart(destination(i), destination(j));
  }
}

size_t Call::position_of(std::string_view name) const {
  for (size_t i = 0; i < schema_.parameters.size(); ++i) {
    if (schema_.parameters[i].name == name) return i;
  }
  fail(schema_.name, " has no parameter called ", name);
}

std::optional<Type> Call::dtype(std::string_view name) const {
  const std::optional<int32_t> torch_code = scalar<int32_t>(name);
  return torch_code ? std::optional(type_of_code(*torch_code)) : std::nullopt;
}

const Tensor& Call::destination(size_t result) const {
  static const Tensor none;
  return result < schema_.destinations ? arguments_[result].tensor : none;
}

StableIValue Call::box(size_t position) const {
  const Argument& argument = arguments_[position];
  if (schema_.parameters[position].is_list) {
    std::vector<AtenTensorHandle> handles;
    for (const Tensor& tensor : argument.list) handles.push_back(tensor.new_handle());
    return ivalue::from(handles);
  }
  const std::optional<StableIValue> word =
      argument.tensor ? ivalue::from(argument.tensor.new_handle()) : argument.word;
  return schema_.parameters[position].is_optional ? ivalue::from(word) : *word;
}

void Call::run_reference() {
  std::array<StableIValue, kMaxParameters> stack{};
  for (size_t i = schema_.destinations; i < schema_.parameters.size(); ++i) {
    stack[i - schema_.destinations] = box(i);
  }
  if (torch_call_dispatcher(schema_.reference.c_str(), "", stack.data(), TORCH_ABI_VERSION) !=
      TORCH_SUCCESS) {
    fail(schema_.name, ": ", schema_.reference, " failed on ", device_, "; call it directly to see why");
  }
  for (size_t i = 0; i < schema_.results; ++i) {
    results_[i] = Tensor(ivalue::to<AtenTensorHandle>(stack[i]), label("a result"));
  }
}

const Tensor& Call::output(size_t result, Dims shape, Type type, bool directly_writable) {
  if (schema_.destinations > 0 && (directly_writable || !destination(result))) return destination(result);
  return results_[result] = Tensor::allocate(shape, type, device_, label("a result"));
}

Gpu Call::gpu() {
  if (!context_) context_ = backend::enter(device_);
  // Freeing scratch while its kernels are queued is safe: torch reuses it only in this stream's order.
  const auto scratch = [this](size_t bytes) {
    scratch_ = Tensor::allocate({static_cast<int64_t>(bytes)}, Type::u8, device_, label("scratch memory"));
    return scratch_.data();
  };
  return {context_->device, context_->stream, scratch};
}

void Call::finish(StableIValue* stack) {
  for (size_t i = 0; i < schema_.results; ++i) {
    if (schema_.destinations == 0) {
      stack[i] = ivalue::from(results_[i].release());
    } else if (destination(i) && results_[i]) {
      destination(i).copy_from(results_[i]);
    }
  }
}

}  // namespace decodeops::binding
