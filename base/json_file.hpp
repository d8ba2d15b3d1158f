#pragma once

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "base/error.hpp"
#include "base/json_depth.hpp"
#include "base/mapped_file.hpp"
#include "base/text.hpp"

namespace lockstep {

using Json = nlohmann::json;

inline void require_short_json(std::string_view text) {
  constexpr size_t longest = size_t{256} << 20;
  if (text.size() > longest)
    throw Error("the JSON has {} bytes; the limit is {}", text.size(), longest);
}

inline Json parse_json_object(std::string_view text) {
  require_short_json(text);
  require_shallow_json(text);
  try {
    Json json = Json::parse(text);
    if (!json.is_object()) throw Error("the JSON is not an object");
    return json;
  } catch (const Json::parse_error& error) {
    throw Error("damaged or truncated JSON at byte {}", error.byte);
  } catch (const Json::out_of_range&) {
    throw Error("the JSON holds a number that is too large");
  }
}

// Any JSON value, as the one field of an object.
inline Json parse_as_field(std::string_view key, std::string_view text) {
  return parse_json_object(fmt::format(R"({{"{}":{}}})", key, text));
}

// Python writes a bare Infinity or NaN, which is no JSON. The second becomes a string.
inline Json parse_python_json(std::string_view text) {
  require_short_json(text);
  std::string plain;
  bool is_in_string = false;
  while (!text.empty()) {
    std::string_view next = text.substr(0, text.front() == '\\' ? 2 : 1);
    std::string_view spelling = next;
    if (!is_in_string && text.starts_with("Infinity"))
      std::tie(next, spelling) = std::pair("Infinity", "1e308");
    if (!is_in_string && text.starts_with("NaN"))
      std::tie(next, spelling) = std::pair("NaN", R"("NaN")");
    is_in_string ^= next == "\"";
    plain += spelling;
    text.remove_prefix(next.size());
  }
  return parse_json_object(plain);
}

// On one line, whatever bytes its strings hold.
inline std::string as_text(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

inline Json read_json_object(const std::filesystem::path& path) {
  const MappedFile file(path);
  file.reject_placeholder();
  return parse_json_object(file.text());
}

inline Json read_python_json(const std::filesystem::path& path) {
  const MappedFile file(path);
  file.reject_placeholder();
  return parse_python_json(file.text());
}

// The double with the float's shortest decimal form, so that 1e-5 is written as 1e-05.
inline double as_written(float value) { return parse_real(fmt::format("{}", value), "setting"); }

// Null counts as absent: transformers writes it for settings that are off.
inline bool has_field(const Json& object, const std::string& key) {
  return object.contains(key) && !object[key].is_null();
}

// False if a cast to an integer, or to a list of them, would change the value.
template <typename Value>
bool is_exact_as(const Json& value) {
  if constexpr (std::is_integral_v<Value> && !std::is_same_v<Value, bool>) {
    if (!value.is_number()) return false;
    const auto number = value.get<double>();
    return std::abs(number) < 0x1p63 && number == std::trunc(number) &&
           std::in_range<Value>(static_cast<int64_t>(number));
  } else if constexpr (std::ranges::range<Value> && !std::is_same_v<Value, Json> &&
                       !std::is_same_v<Value, std::string>) {
    return !value.is_array() ||
           std::all_of(value.begin(), value.end(), is_exact_as<typename Value::value_type>);
  }
  return true;
}

template <typename Value>
Value field(const Json& object, const std::string& key) {
  if (!has_field(object, key)) throw Error("'{}' is missing", key);
  const Json& value = object[key];
  if constexpr (std::is_same_v<Value, size_t>) {
    if (!value.is_number_unsigned()) throw Error("'{}' must be a whole number", key);
  }
  if (!is_exact_as<Value>(value)) throw Error("'{}' may hold only whole numbers in its range", key);
  try {
    return value.get<Value>();
  } catch (const Json::type_error&) {
    throw Error("'{}' cannot be of type {}", key, value.type_name());
  }
}

template <typename Value>
Value field(const Json& object, const std::string& key, Value fallback) {
  return has_field(object, key) ? field<Value>(object, key) : std::move(fallback);
}

}  // namespace lockstep
