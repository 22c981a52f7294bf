// An op's schema, parsed as far as is needed to take its arguments off torch's stack and to name them.
#pragma once

#include <bitset>
#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace decodeops::binding {

constexpr size_t kMaxParameters = 24;
constexpr size_t kMaxResults = 5;

struct Parameter {
  std::string name;
  bool is_tensor = false;  // If neither, it is a number, a flag or a dtype, which fits in a word
  bool is_text = false;
  bool is_optional = false;
  bool is_list = false;  // Of tensors
  bool is_written = false;
  bool may_hold_none = false;                // As a list
  std::bitset<kMaxParameters> aliases = {};  // By position: the parameters that may be the same view
};

struct Schema {
  // `text` is as torch takes it: "name(Type parameter=default, ...) -> results".
  explicit Schema(std::string_view text);

  size_t position_of(std::string_view parameter) const;

  // Lets a written tensor be the very same view as another argument, though not overlap it in any other way.
  Schema& allow_alias(std::string_view written, std::string_view other);

  std::string name;
  std::vector<Parameter> parameters;
  size_t results = 0;          // Of the functional form
  size_t destinations = 0;     // Leading parameters of an out form, which take the place of the results
  bool spans_devices = false;  // Whether the op's body checks where its tensors lie
};

}  // namespace decodeops::binding
