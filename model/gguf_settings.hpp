#pragma once

#include <map>
#include <set>

#include "base/error.hpp"
#include "model/gguf_file.hpp"

namespace lockstep {

// The keys under an architecture's prefix. It remembers which were read, so that one that was not
// can be refused.
class GgufSettings {
 public:
  GgufSettings(const GgufMetadata& metadata, std::string_view architecture)
      : metadata_(metadata), prefix_(std::string(architecture) + ".") {}

  size_t count(std::string_view name) { return required(metadata_.count(key(name)), name); }
  size_t count(std::string_view name, size_t fallback) {
    return metadata_.count(key(name)).value_or(fallback);
  }
  float real(std::string_view name) { return static_cast<float>(required(number(name), name)); }
  float real(std::string_view name, float fallback) {
    return static_cast<float>(number(name).value_or(fallback));
  }
  std::string_view text(std::string_view name, std::string_view fallback) {
    return metadata_.text(key(name)).value_or(fallback);
  }

  std::vector<double> numbers(std::string_view name) { return metadata_.numbers(key(name)); }

  // Gives a real setting a value, in case the file has none.
  void assume(std::string_view name, double value) { assumed_.emplace(name, value); }

  void ignore(std::string_view name) { key(name); }
  // With any other value it stays unread.
  void ignore_if(std::string_view name, double harmless) {
    if (metadata_.holds_only(prefix_ + std::string(name), harmless)) ignore(name);
  }

  void refuse_unless(std::string_view name, double supported) {
    const double value = metadata_.number(key(name)).value_or(supported);
    if (value != supported) throw Error("{} = {} is not supported", key(name), value);
  }

  std::vector<std::string> unread() const {
    std::vector<std::string> keys = metadata_.keys();
    std::erase_if(keys, [&](const std::string& key) {
      return !key.starts_with(prefix_) || read_.contains(key);
    });
    return keys;
  }

 private:
  std::optional<double> number(std::string_view name) {
    if (const auto stated = metadata_.number(key(name))) return stated;
    const auto assumed = assumed_.find(name);
    return assumed == assumed_.end() ? std::nullopt : std::optional(assumed->second);
  }

  const std::string& key(std::string_view name) {
    return *read_.insert(prefix_ + std::string(name)).first;
  }

  template <typename Value>
  Value required(std::optional<Value> value, std::string_view name) {
    if (!value) throw Error("setting '{}' is missing", key(name));
    return *value;
  }

  const GgufMetadata& metadata_;
  std::string prefix_;
  std::set<std::string> read_;
  std::map<std::string, double, std::less<>> assumed_;
};

}  // namespace lockstep
