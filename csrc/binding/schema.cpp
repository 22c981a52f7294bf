#include "binding/schema.h"

#include <algorithm>

#include "core/error.h"

namespace decodeops::binding {
namespace {

// Removes from `text` its start, up to and including `separator`, and returns what came before that.
std::string_view take_until(std::string_view& text, std::string_view separator) {
  const std::string_view taken = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), taken.size() + separator.size()));
  return taken;
}

Parameter parse_parameter(std::string_view text) {
  const std::string_view type = take_until(text, " ");
  return {std::string(take_until(text, "=")), type.rfind("Tensor", 0) == 0, type.back() == '?',
          type.back() == ']', type.find('!') != type.npos};
}

}  // namespace

Schema::Schema(std::string_view text)
    : name(take_until(text, "(")), reference("decodeops_reference::" + name) {
  for (std::string_view list = take_until(text, ") -> "); !list.empty();) {
    const std::string_view entry = take_until(list, ", ");
    if (entry != "*") parameters.push_back(parse_parameter(entry));
  }
  results = text == "()" ? 0 : 1 + std::count(text.begin(), text.end(), ',');
  if (parameters.size() > kMaxParameters || results > kMaxResults) {
    fail(name, " has more than ", kMaxParameters, " parameters or ", kMaxResults, " results");
  }
}

}  // namespace decodeops::binding
