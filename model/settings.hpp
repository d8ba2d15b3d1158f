#pragma once

#include <initializer_list>

#include "base/json_file.hpp"

// A setting that is passed over in silence can turn a wrong engine into a pass. So each reader
// lists the keys that it reproduces or knows to be harmless, and accepts no other that is switched
// on.
namespace lockstep {

inline bool is_switched_off(const Json& value) { return value == false || value.empty(); }

// A list has names between spaces. "name=VALUE" accounts only for that value, as JSON writes it.
using SettingLists = std::initializer_list<std::string_view>;

inline std::vector<std::string> unaccounted_settings(const Json& settings, SettingLists lists) {
  std::vector<std::string> others;
  for (const auto& item : settings.items()) {
    const auto accounts_for_it = [&](std::string_view word) {
      const size_t sign = word.find('=');
      return word.substr(0, sign) == item.key() &&
             (sign == std::string_view::npos || Json::parse(word.substr(sign + 1)) == item.value());
    };
    const auto has_it = [&](std::string_view list) {
      return std::ranges::any_of(split(list, " "), accounts_for_it);
    };
    if (!is_switched_off(item.value()) && std::ranges::none_of(lists, has_it))
      others.push_back(item.key());
  }
  return others;
}

inline void require_known_settings(const Json& settings, SettingLists lists) {
  if (!settings.is_object())
    throw Error("settings must be an object, not {}", settings.type_name());
  const std::vector<std::string> others = unaccounted_settings(settings, lists);
  if (others.empty()) return;
  const Json& value = settings[others.front()];
  throw Error("setting '{}' is not supported{}", others.front(),
              value.is_string() || value.is_number() ? " as " + value.dump() : "");
}

}  // namespace lockstep
