#include "binding/registry.h"

namespace decodeops::binding::detail {
namespace {

constexpr const char* kNamespace = C10_STRINGIZE(DECODEOPS_NAMESPACE);
constexpr const char* kNative = "decodeops_native";

}  // namespace

Schema define_op(Library& library, const std::string& text, Run run, bool spans_devices) {
  // Registrations last as long as the library object that made them.
  static Library cpu(Library::Kind::IMPL, kNamespace, "CPU", __FILE__, __LINE__);
  static Library cuda(Library::Kind::IMPL, kNamespace, "CUDA", __FILE__, __LINE__);
  static Library native(Library::Kind::FRAGMENT, kNative, nullptr, __FILE__, __LINE__);
  static Library native_cpu(Library::Kind::IMPL, kNative, "CPU", __FILE__, __LINE__);
  static Library native_cuda(Library::Kind::IMPL, kNative, "CUDA", __FILE__, __LINE__);
  Schema schema(text);
  schema.spans_devices = spans_devices;
  library.def(text.c_str());
  if (backend::has_python_kernels()) {
    native.def((text.substr(0, text.find(" -> ")) + " -> ()").c_str());
    native_cpu.impl(schema.name.c_str(), run);
    (spans_devices ? native_cuda : cuda).impl(schema.name.c_str(), run);
  } else {
    cpu.impl(schema.name.c_str(), run);
  }
  return schema;
}

Schema define_out_form(Library& library, const std::string& text, const std::string& destinations, Run run) {
  const Schema functional(text);
  const size_t first = text.find('(') + 1;
  const std::string parameters = text.substr(first, text.find(") -> ") - first);
  Schema schema =
      define_op(library, functional.name + "_out(" + destinations + ", " + parameters + ") -> ()", run);
  schema.results = schema.destinations = functional.results;
  return schema;
}

}  // namespace decodeops::binding::detail
