#pragma once

#include <algorithm>
#include <iterator>
#include <string>
#include <string_view>

#include "base/error.hpp"
#include "base/text.hpp"

namespace lockstep {

// Look-ups in tables whose rows have a `name`.

template <typename Value>
struct Choice {
  std::string_view name;
  Value value;
};

template <typename Table, typename Value>
std::string_view name_in(const Table& choices, Value value) {
  return std::ranges::find(choices, value, &Choice<Value>::value)->name;
}

template <typename Table>
auto find_named(const Table& table, std::string_view name) {
  const auto row = std::find_if(std::begin(table), std::end(table),
                                [&](const auto& candidate) { return candidate.name == name; });
  return row == std::end(table) ? nullptr : &*row;
}

template <typename Table>
std::string list_names(const Table& table) {
  std::string names;
  for (const auto& row : table) {
    names += names.empty() ? "" : ", ";
    names += row.name;
  }
  return names;
}

// For a name that the user mistyped.
template <typename Table>
std::string nearest_name(const Table& table, std::string_view name) {
  const auto distance = [&](const auto& row) { return edit_distance(name, row.name); };
  return std::string(std::ranges::min_element(table, {}, distance)->name);
}

template <typename Table>
const auto& require_named(const Table& table, std::string_view name, std::string_view what) {
  const auto* row = find_named(table, name);
  if (row == nullptr) {
    throw Unsupported("{} '{}' is not supported (supported: {})", what, name, list_names(table));
  }
  return *row;
}

}  // namespace lockstep
