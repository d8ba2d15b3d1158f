#pragma once

#include <toml++/toml.h>

#include <cmath>
#include <set>

#include "base/error.hpp"

namespace lockstep::gate {

// A TOML table whose values are taken by type, so that a wrong or unknown one is an error.
class Table {
 public:
  explicit Table(const toml::node& node) : table_(node.as_table()) {
    if (table_ == nullptr) throw Error("line {}: a table is needed", line_of(node));
  }

  static uint32_t line_of(const toml::node& node) { return node.source().begin.line; }

  const toml::table& operator*() const { return *table_; }

  const toml::node* node(const std::string& key) {
    known_.insert(key);
    return table_->get(key);
  }

  template <typename Value>
  std::optional<Value> get(const std::string& key) {
    const toml::node* found = node(key);
    return found == nullptr ? std::nullopt : std::optional(value_of<Value>(*found, key));
  }

  // A lone value stands for a list of one.
  std::vector<const toml::node*> items(const std::string& key) {
    const toml::node* found = node(key);
    if (found == nullptr) return {};
    if (!found->is_array()) return {found};
    std::vector<const toml::node*> all;
    for (const toml::node& item : *found->as_array()) all.push_back(&item);
    return all;
  }

  // Whole numbers are taken as their text.
  std::vector<std::string> words(const std::string& key) {
    std::vector<std::string> all;
    for (const toml::node* item : items(key))
      all.push_back(item->is_integer() ? std::to_string(*item->value<int64_t>())
                                       : value_of<std::string>(*item, key));
    return all;
  }

  std::string joined(const std::string& key) {
    return fmt::format("{}", fmt::join(words(key), ","));
  }

  void require_no_other_keys() const {
    for (const auto& [key, value] : *table_) {
      if (!known_.contains(std::string(key.str())))
        throw Error("line {}: '{}' is not a known key (known: {})", line_of(value), key.str(),
                    fmt::join(known_, ", "));
    }
  }

 private:
  template <typename Value>
  static Value value_of(const toml::node& node, const std::string& key) {
    constexpr bool is_flag = std::is_same_v<Value, bool>;
    // The library would cast a real number to a count before it knows that it fits.
    const bool fits = !std::is_integral_v<Value> || std::abs(node.value_or(0.0)) < 0x1p63;
    const std::optional<Value> value = fits ? node.value<Value>() : std::nullopt;
    if (value && node.is_boolean() == is_flag) return *value;
    const char* kind = std::is_integral_v<Value> ? "a count" : "a number";
    if (is_flag || std::is_same_v<Value, std::string>)
      kind = is_flag ? "true or false" : "text in quotes";
    throw Error("line {}: '{}' must be {}", line_of(node), key, kind);
  }

  const toml::table* table_;
  std::set<std::string> known_;
};

}  // namespace lockstep::gate
