#include "binding/schema.h"

#include <algorithm>
#include <functional>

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
  return {std::string(take_until(text, "=")),
          type.rfind("Tensor", 0) == 0,
          type.rfind("str", 0) == 0,
          type.back() == '?',
          type.back() == ']',
          type.find('!') != type.npos,
          type.find("?[") != type.npos};
}

}  // namespace

Schema::Schema(std::string_view text) : name(take_until(text, "(")) {
  for (std::string_view list = take_until(text, ") -> "); !list.empty();) {
    const std::string_view entry = take_until(list, ", ");
    if (entry != "*") parameters.push_back(parse_parameter(entry));
  }
  results = text == "()" ? 0 : 1 + std::count(text.begin(), text.end(), ',');
  if (!std::is_partitioned(parameters.begin(), parameters.end(), std::mem_fn(&Parameter::is_written))) {
    fail(name, " has a written parameter after one that is only read");
  }
  if (parameters.size() > kMaxParameters || results > kMaxResults) {
    fail(name, " has more than ", kMaxParameters, " parameters or ", kMaxResults, " results");
  }
}

size_t Schema::position_of(std::string_view parameter) const {
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (parameters[i].name == parameter) return i;
  }
  fail(name, " has no parameter called ", parameter);
}

Schema& Schema::allow_alias(std::string_view written, std::string_view other) {
  parameters[position_of(written)].aliases.set(position_of(other));
  return *this;
}

}  // namespace decodeops::binding
