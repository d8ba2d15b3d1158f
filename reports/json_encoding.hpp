#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <functional>
#include <optional>
#include <ranges>
#include <type_traits>
#include <utility>

#include "reports/ordered_json.hpp"

// The ways in which a value becomes JSON. Each says together how the value is written, read and
// described in a schema, so the three cannot disagree.
namespace lockstep::reports::encoding {

template <typename Value, typename = void>
struct Checked : nlohmann::adl_serializer<Value> {};

// The library would cast any number to an integer, whether or not it fits.
template <std::integral Value>
requires(!std::same_as<Value, bool>) struct Checked<Value, void> : nlohmann::adl_serializer<Value> {
  static void from_json(const auto& json, Value& value) {
    int64_t whole = 0;
    if (json.is_number_integer()) nlohmann::from_json(json, whole);
    if (!json.is_number_integer() || !std::in_range<Value>(whole))
      throw std::runtime_error(fmt::format("{} is no whole number in its range", json.dump()));
    value = static_cast<Value>(whole);
  }
};

using Parsed = nlohmann::basic_json<std::map, std::vector, std::string, bool, int64_t, uint64_t,
                                    double, std::allocator, Checked>;

// It refers to one value, which must outlive it.
struct Encoding {
  std::function<Json()> write;
  std::function<void(const Parsed&)> read;
  std::function<Json()> schema;
  std::function<bool()> is_read = [] { return true; };  // if not, its key is passed over
};

// As a parameter it is not deduced, so the argument may be an overloaded function.
template <typename Value>
using Encoder = std::type_identity_t<Encoding (*)(Value&)>;

enum class Presence {
  Optional,   // read if it is there and not null: right for a new field, which old verdicts lack
  Sparse,     // optional, and not written if it is null or empty
  Needed,     // the reader refuses an object without it
  Promised,   // the schema requires it
  Essential,  // both needed and promised
};

struct Field {
  const char* key;
  Encoding value;
  Presence presence = Presence::Optional;
};

// Its fields are written, and read, in this order.
Encoding object(std::vector<Field> fields);

// Null is written unless `condition` holds.
Encoding when(bool condition, Encoding value);
// The reader and the schema accept null.
Encoding or_null(Encoding value);
// An empty object stands for none.
Encoding or_empty(Encoding value);
// A string that is null if empty.
Encoding text_or_null(std::string& text);
// A number that `bounded` keeps finite.
Encoding figure(double& value);
// A number, or "nan", "inf" or "-inf".
Encoding number_or_name(double& value);

// These add only to the schema.
Encoding with_keyword(Encoding value, const char* keyword, const Json& argument);
Encoding one_of(Encoding value, const Json& choices);
Encoding described(Encoding value, const char* description);
// Its schema is defined at `address`.
Encoding defined_at(Encoding value, const char* address);
// `action` may throw, or fill in what follows from the value.
Encoding after_reading(Encoding value, std::function<void()> action);

template <typename Value>
Json plain_schema() {
  if constexpr (std::same_as<Value, bool>) return {{"type", "boolean"}};
  if constexpr (std::integral<Value>) return {{"type", "integer"}};
  if constexpr (std::floating_point<Value>) return {{"type", "number"}};
  if constexpr (std::same_as<Value, std::string>) return {{"type", "string"}};
  if constexpr (std::ranges::range<Value>)
    return {{"type", "array"}, {"items", plain_schema<typename Value::value_type>()}};
}

// A boolean, number or string, or a list of them, as it is.
template <typename Value>
Encoding plain(Value& value) {
  return {[&value] { return Json(value); }, [&value](const Parsed& json) { json.get_to(value); },
          plain_schema<Value>};
}

// A status, by its name.
template <typename Enum, size_t Count>
Encoding named(Enum& value, const std::array<const char*, Count>& names) {
  return {[&] { return Json(names.at(static_cast<size_t>(value))); },
          [&](const Parsed& json) {
            const auto found = std::ranges::find(names, json.get<std::string>());
            if (found == names.end())
              throw std::runtime_error(fmt::format("{} is not a known status", json.dump()));
            value = static_cast<Enum>(found - names.begin());
          },
          [&] {
            return Json{{"enum", names}};
          }};
}

template <typename Value>
Json schema_of(Encoder<Value> encode) {
  Value sample{};
  return encode(sample).schema();
}

template <typename Item>
Encoding list(std::vector<Item>& items, Encoder<Item> encode) {
  return {[&items, encode] {
            Json json = Json::array();
            for (Item& item : items) json.push_back(encode(item).write());
            return json;
          },
          [&items, encode](const Parsed& json) {
            for (const Parsed& item : json) encode(items.emplace_back()).read(item);
          },
          [encode] {
            return Json{{"type", "array"}, {"items", schema_of<Item>(encode)}};
          }};
}

// For a sparse field.
template <typename Value>
Encoding if_any(std::optional<Value>& value, Encoder<Value> encode) {
  return {
      [&value, encode] { return value ? encode(*value).write() : Json(); },
      [&value, encode](const Parsed& json) { encode(value ? *value : value.emplace()).read(json); },
      [encode] { return schema_of<Value>(encode); }};
}

template <typename Value>
Encoding nullable(std::optional<Value>& value, Encoder<Value> encode = plain<Value>) {
  return or_null(if_any(value, encode));
}

// More of a value whose presence an earlier field has decided.
template <typename Value>
Encoding rest_of(std::optional<Value>& value, Encoder<Value> encode) {
  Encoding rest = if_any(value, encode);
  rest.schema = or_null(rest).schema;
  rest.is_read = [&value] { return value.has_value(); };
  return rest;
}

// It follows from other fields, so it is not read.
template <typename Value>
Encoding derived(Value value, Encoder<Value> encode = plain<Value>) {
  return {[copy = std::move(value), encode]() mutable { return encode(copy).write(); }, nullptr,
          [encode] { return schema_of<Value>(encode); }, [] { return false; }};
}

}  // namespace lockstep::reports::encoding
