#include "binding/registry.h"

namespace decodeops::binding::detail {
namespace {

constexpr const char* kNamespace = C10_STRINGIZE(DECODEOPS_NAMESPACE);

Schema define_op(Library& library, const std::string& text, Run run) {
  // Registrations last as long as the library object that made them.
  static Library cpu(Library::Kind::IMPL, kNamespace, "CPU", __FILE__, __LINE__);
  static Library cuda(Library::Kind::IMPL, kNamespace, "CUDA", __FILE__, __LINE__);
  Schema schema(text);
  library.def(text.c_str());
  cpu.impl(schema.name.c_str(), run);
  cuda.impl(schema.name.c_str(), run);
  return schema;
}

}  // namespace

Schema define_functional(Library& library, const std::string& text, Run run) {
  if (backend::defines_reference()) {
    static Library references(Library::Kind::FRAGMENT, "decodeops_reference", nullptr, __FILE__, __LINE__);
    references.def(text.c_str());
  }
  return define_op(library, text, run);
}

Schema define_out_form(Library& library, const std::string& text, const std::string& destinations, Run run) {
  const Schema functional(text);
  const size_t first = text.find('(') + 1;
  const std::string parameters = text.substr(first, text.find(") -> ") - first);
  Schema schema =
      define_op(library, functional.name + "_out(" + destinations + ", " + parameters + ") -> ()", run);
  schema.reference = functional.reference;
  schema.results = schema.destinations = functional.results;
  return schema;
}

}  // namespace decodeops::binding::detail
