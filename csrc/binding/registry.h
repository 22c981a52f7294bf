// Registers ops. A family calls `define` for each of its own, inside its library fragment:
//
//   STABLE_TORCH_LIBRARY_FRAGMENT(DECODEOPS_NAMESPACE, m) {
//     define<argmax_op>(m, "argmax(Tensor logits) -> Tensor");
//   }
#pragma once

#include <torch/csrc/stable/library.h>

#include <optional>
#include <string>

#include "binding/call.h"
#include "binding/schema.h"

namespace decodeops::binding {

using Library = torch::stable::detail::StableLibrary;
using Body = void (*)(Call&);

namespace detail {

// The dispatcher takes a bare function pointer, so each form of each op needs a function of its own.
template <Body kBody, bool kOutForm>
struct Entry {
  static inline std::optional<Schema> schema;

  static void run(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
    Call call(*schema, stack);
    kBody(call);
    call.finish(stack);
  }
};

using Run = void (*)(StableIValue*, uint64_t, uint64_t);
Schema define_functional(Library& library, const std::string& text, Run run);
Schema define_out_form(Library& library, const std::string& text, const std::string& destinations, Run run);

}  // namespace detail

// Defines an op for CPU and CUDA tensors, and the schema of its reference.
template <Body kBody>
void define(Library& library, const std::string& schema) {
  using Entry = detail::Entry<kBody, false>;
  Entry::schema = detail::define_functional(library, schema, Entry::run);
}

// For an op whose tensors may lie on the host and on a GPU. It runs on the first GPU among them.
template <Body kBody>
void define_across_devices(Library& library, const std::string& schema) {
  define<kBody>(library, schema);
  detail::Entry<kBody, false>::schema->spans_devices = true;
}

// Also defines `<op>_out(destinations, the same parameters) -> ()`, with the same body.
template <Body kBody>
void define_with_out_form(Library& library, const std::string& schema, const std::string& destinations) {
  define<kBody>(library, schema);
  using Entry = detail::Entry<kBody, true>;
  Entry::schema = detail::define_out_form(library, schema, destinations, Entry::run);
}

}  // namespace decodeops::binding
