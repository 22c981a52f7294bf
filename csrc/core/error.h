// Errors. They reach Python as RuntimeError.
#pragma once

#include <sstream>
#include <stdexcept>

namespace decodeops {

// Throws, with the pieces printed one after another. Callers pass values rather than text, so that a check
// that passes formats nothing.
template <class... Pieces>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Pieces&... pieces) {
  std::ostringstream message;
  (message << ... << pieces);
  throw std::runtime_error(message.str());
}

}  // namespace decodeops
