#pragma once

#include "base/error.hpp"
#include "harness/options/option.hpp"

// The ways to store an option's value. `Path` leads from the arguments to a field, member by
// member.
namespace lockstep {

template <auto... Path>
auto& field_at(Arguments& arguments) {
  return (arguments.*....*Path);
}

template <typename Value>
constexpr Store::Kind kind_of_store(const Value* /*field*/) {
  using enum Store::Kind;
  if constexpr (requires { std::declval<Value>().has_value(); })
    return kind_of_store<typename Value::value_type>(nullptr);
  if (std::is_same_v<Value, std::vector<std::string>>) return Texts;
  if (std::is_same_v<Value, bool>) return Flag;
  return std::is_integral_v<Value> ? Count : std::is_floating_point_v<Value> ? Real : Text;
}

// By the field's type.
template <auto... Path>
constexpr Store into = [] {
  using Field = std::remove_reference_t<decltype(field_at<Path...>(std::declval<Arguments&>()))>;
  constexpr Store::Kind kind = kind_of_store<Field>(nullptr);
  return Store{kind, [](Arguments& arguments, const std::string& option, const std::string& text) {
                 Field& field = field_at<Path...>(arguments);
                 if constexpr (kind == Store::Kind::Flag) {
                   field = true;
                 } else if constexpr (kind == Store::Kind::Count) {
                   field = parse_count(text, option);
                 } else if constexpr (kind == Store::Kind::Real) {
                   field = static_cast<typename Field::value_type>(parse_real(text, option));
                   if (field < 0) throw Error("{} cannot be negative", option);
                 } else if constexpr (kind == Store::Kind::Texts) {
                   field.push_back(text);
                 } else {
                   field = text;
                 }
               }};
}();

template <auto... Path>
constexpr Store turns_off = {Store::Kind::Flag,
                             [](Arguments& arguments, const std::string&, const std::string&) {
                               field_at<Path...>(arguments) = false;
                             }};

template <auto Parse, auto... Path>
constexpr Store parsed = {Store::Kind::Text,
                          [](Arguments& arguments, const std::string&, const std::string& text) {
                            field_at<Path...>(arguments) = Parse(text);
                          }};

template <auto Member>
constexpr Store parsed_report = {
    Store::Kind::Text,
    [](Arguments& arguments, const std::string& option, const std::string& file) {
      if (file.starts_with("--"))
        throw Error("{} needs a file name, or - for standard output", option);
      arguments.*Member = file;
    }};

}  // namespace lockstep
