#include "reports/json_encoding.hpp"

#include <cmath>
#include <memory>

#include "reports/verdict.hpp"

namespace lockstep::reports::encoding {
namespace {

Json write_fields(const std::vector<Field>& fields) {
  Json json = Json::object();
  for (const auto& [key, value, presence] : fields) {
    Json written = value.write();
    if (presence != Presence::Sparse || !written.empty()) json[key] = std::move(written);
  }
  return json;
}

void read_fields(const std::vector<Field>& fields, const Parsed& json) {
  for (const auto& [key, value, presence] : fields) {
    const bool is_needed = presence == Presence::Needed || presence == Presence::Essential;
    const bool is_given =
        json.contains(key) && (presence == Presence::Sparse || !json[key].is_null());
    if ((is_needed || is_given) && value.is_read()) value.read(json.at(key));
  }
}

Json describe_fields(const std::vector<Field>& fields) {
  Json schema = {{"type", "object"}};
  for (const Field& field : fields) {
    if (field.presence == Presence::Promised || field.presence == Presence::Essential)
      schema["required"].push_back(field.key);
  }
  for (const Field& field : fields) schema["properties"][field.key] = field.value.schema();
  return schema;
}

Json allowing_null(Json schema) {
  if (!schema.contains("type")) return schema;
  Json& types = schema["type"];
  if (!types.is_array()) types = Json::array({types});
  if (types.back() != "null") types.push_back("null");
  return schema;
}

}  // namespace

Encoding object(std::vector<Field> fields) {
  const auto shared = std::make_shared<const std::vector<Field>>(std::move(fields));
  return {[shared] { return write_fields(*shared); },
          [shared](const Parsed& json) { read_fields(*shared, json); },
          [shared] { return describe_fields(*shared); }};
}

Encoding when(bool condition, Encoding value) {
  if (!condition) value.write = [] { return Json(); };
  return value;
}

Encoding or_null(Encoding value) {
  value.read = [read = std::move(value.read)](const Parsed& json) {
    if (!json.is_null()) read(json);
  };
  value.schema = [schema = std::move(value.schema)] { return allowing_null(schema()); };
  return value;
}

Encoding or_empty(Encoding value) {
  value.write = [write = std::move(value.write)] {
    Json written = write();
    return written.is_null() ? Json::object() : written;
  };
  value.read = [read = std::move(value.read)](const Parsed& json) {
    if (!json.empty()) read(json);
  };
  return value;
}

Encoding text_or_null(std::string& text) { return or_null(when(!text.empty(), plain(text))); }

Encoding figure(double& value) {
  Encoding number = plain(value);
  number.write = [&value] { return Json(bounded(value)); };
  return number;
}

// The library would write those that are not finite as null, which reads as "no value".
Encoding number_or_name(double& value) {
  return {[&value]() -> Json {
            if (std::isnan(value)) return "nan";
            if (std::isinf(value)) return value > 0 ? "inf" : "-inf";
            return value;
          },
          [&value](const Parsed& json) {
            value = json.is_string() ? std::stod(json.get<std::string>()) : json.get<double>();
          },
          [] {
            return Json{{"anyOf", {plain_schema<double>(), {{"enum", {"nan", "inf", "-inf"}}}}}};
          }};
}

Encoding with_keyword(Encoding value, const char* keyword, const Json& argument) {
  value.schema = [schema = std::move(value.schema), keyword, argument] {
    Json extended = schema();
    extended[keyword] = argument;
    return extended;
  };
  return value;
}

Encoding one_of(Encoding value, const Json& choices) {
  return with_keyword(std::move(value), "enum", choices);
}

Encoding described(Encoding value, const char* description) {
  return with_keyword(std::move(value), "description", description);
}

Encoding defined_at(Encoding value, const char* address) {
  value.schema = [address] { return Json{{"$ref", address}}; };
  return value;
}

Encoding after_reading(Encoding value, std::function<void()> action) {
  value.read = [read = std::move(value.read), then = std::move(action)](const Parsed& json) {
    read(json);
    then();
  };
  return value;
}

}  // namespace lockstep::reports::encoding
