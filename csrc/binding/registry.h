// Registers ops. A family calls `define` for each of its own, inside its library fragment:
//
//   STABLE_TORCH_LIBRARY_FRAGMENT(DECODEOPS_NAMESPACE, m) {
//     define<argmax_op>(m, "argmax(Tensor logits) -> Tensor");
//   }
//
// For CUDA tensors the dispatcher calls the op's body. For CPU tensors it calls a kernel written in Python,
// which runs the body as `decodeops_native::<op>`, only to check the arguments, and then the reference. The
// body cannot call the reference itself, since torch's C interface reduces every exception to an error code.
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
Schema define_op(Library& library, const std::string& text, Run run, bool spans_devices = false);
Schema define_out_form(Library& library, const std::string& text, const std::string& destinations, Run run);

}  // namespace detail

template <Body kBody>
Schema& define(Library& library, const std::string& schema) {
  using Entry = detail::Entry<kBody, false>;
  return Entry::schema.emplace(detail::define_op(library, schema, Entry::run));
}

// For an op whose tensors may lie on the host and on a GPU. It runs on the first GPU among them. Those calls
// also pass through Python, which tells torch's allocator of pinned memory about them.
template <Body kBody>
Schema& define_across_devices(Library& library, const std::string& schema) {
  using Entry = detail::Entry<kBody, false>;
  return Entry::schema.emplace(detail::define_op(library, schema, Entry::run, /*spans_devices=*/true));
}

// Also defines `<op>_out(destinations, the same parameters) -> ()`, with the same body. Returns that form.
template <Body kBody>
Schema& define_with_out_form(Library& library, const std::string& schema, const std::string& destinations) {
  define<kBody>(library, schema);
  using Entry = detail::Entry<kBody, true>;
  return Entry::schema.emplace(detail::define_out_form(library, schema, destinations, Entry::run));
}

}  // namespace decodeops::binding
