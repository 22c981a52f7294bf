#include "binding/call.h"

#include <utility>

#include "binding/checks.h"
#include "binding/footprint.h"

namespace decodeops::binding {

namespace ivalue = torch::stable::detail;

namespace {

// torch's own conversion leaks a copy of the string.
std::string take_text(StringHandle handle) {
  const char* characters = nullptr;
  size_t length = 0;
  torch_string_c_str(handle, &characters);
  torch_string_length(handle, &length);
  std::string text(characters, length);
  torch_delete_string(handle);
  return text;
}

}  // namespace

Call::Call(const Schema& schema, StableIValue* stack) : schema_(schema) {
  // No check comes before everything on the stack has an owner, so that a refused call leaks nothing.
  for (size_t i = 0; i < schema.parameters.size(); ++i) {
    const Parameter& parameter = schema.parameters[i];
    const std::optional<StableIValue> word =
        parameter.is_optional ? ivalue::to<std::optional<StableIValue>>(stack[i]) : stack[i];
    if (parameter.is_list) {
      Label element = label(parameter.name);
      const auto append = [&](const auto& handles) {
        for (const std::optional<AtenTensorHandle> handle : handles) {
          ++element.position;
          arguments_[i].list.push_back(handle ? Tensor(*handle, element) : Tensor());
        }
      };
      parameter.may_hold_none ? append(ivalue::to<std::vector<std::optional<AtenTensorHandle>>>(*word))
                              : append(ivalue::to<std::vector<AtenTensorHandle>>(*word));
    } else if (word && parameter.is_tensor) {
      arguments_[i].tensor = Tensor(ivalue::to<AtenTensorHandle>(*word), label(parameter.name));
    } else if (word && parameter.is_text) {
      arguments_[i].text = take_text(ivalue::to<StringHandle>(*word));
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

void Call::check_written() {
  const std::vector<Parameter>& parameters = schema_.parameters;
  if (!parameters[0].is_written) return;  // Every schema starts with what it writes

  std::vector<std::pair<size_t, Footprint>> all;
  all.reserve(parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (arguments_[i].tensor) all.emplace_back(i, arguments_[i].tensor);
    for (const Tensor& tensor : arguments_[i].list) {
      if (tensor) all.emplace_back(i, tensor);
    }
  }

  for (auto first = all.begin(); first != all.end() && parameters[first->first].is_written; ++first) {
    const auto& [position, written] = *first;
    if (const Tensor& tensor = written.tensor(); written.overlaps_itself()) {
      tensor.label().must_be("free of elements that overlap, got shape ", tensor.shape(), " with strides ",
                             tensor.strides());
    }
    for (auto second = first + 1; second != all.end(); ++second) {
      const auto& [other_position, other] = *second;
      if (!written.overlaps(other)) continue;
      const bool may_alias = parameters[position].aliases[other_position];
      if (may_alias && written.coincides_with(other)) continue;
      if (position < schema_.destinations && other_position >= schema_.destinations) {
        overlaps_input_.set(position);
      } else {
        other.tensor().label().must_be("apart from ", written.tensor().label(),
                                       may_alias ? ", or the same view" : "", ", got memory that overlaps");
      }
    }
  }
}

std::optional<Type> Call::dtype(std::string_view name) const {
  const std::optional<int32_t> torch_code = scalar<int32_t>(name);
  return torch_code ? std::optional(type_of_code(*torch_code)) : std::nullopt;
}

const Tensor& Call::destination(size_t result) const {
  static const Tensor none;
  return result < schema_.destinations ? arguments_[result].tensor : none;
}

const Tensor& Call::output(size_t result, Dims shape, Type type, bool directly_writable) {
  const bool needs_copy = destination(result) && (overlaps_input_[result] || !directly_writable);
  if (schema_.destinations > 0 && !needs_copy) return destination(result);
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
  if (!runs_kernels()) return;
  for (size_t i = 0; i < schema_.results; ++i) {
    if (schema_.destinations == 0) {
      stack[i] = ivalue::from(results_[i].release());
    } else if (destination(i) && results_[i]) {
      destination(i).copy_from(results_[i]);
    }
  }
}

}  // namespace decodeops::binding
