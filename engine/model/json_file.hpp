#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>

#include "engine/model/error.hpp"
#include "engine/model/json_depth.hpp"
#include "engine/model/mapped_file.hpp"
#include "engine/model/text.hpp"

namespace lockstep {

using Json = nlohmann::json;

inline Json parse_json_object(std::string_view text) {
  constexpr size_t longest = size_t{256} << 20;
  if (text.size() > longest)
    throw Error("the JSON has {} bytes; the limit is {}", text.size(), longest);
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

inline Json read_json_object(const std::filesystem::path& path) {
  const MappedFile file(path);
  file.reject_placeholder();
  return parse_json_object(file.text());
}

// The double with the float's shortest decimal form, so that 1e-5 is written as 1e-05.
inline double as_written(float value) { return parse_real(fmt::format("{}", value), "setting"); }

// Null counts as absent: transformers writes it for settings that are off.
inline bool has_field(const Json& object, const std::string& key) {
  return object.contains(key) && !object[key].is_null();
}

template <typename Value>
Value field(const Json& object, const std::string& key) {
  if (!has_field(object, key)) throw Error("'{}' is missing", key);
  const Json& value = object[key];
  if constexpr (std::is_same_v<Value, size_t>) {
    if (!value.is_number_unsigned()) throw Error("'{}' must be a whole number", key);
  }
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
