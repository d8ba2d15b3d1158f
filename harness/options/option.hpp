#pragma once

#include "base/text.hpp"
#include "harness/options/arguments.hpp"

namespace lockstep {

// Where an option's value goes. It arrives as text, because CLI11 would read an empty value as
// "not given", and "010" as eight.
struct Store {
  enum class Kind { Flag, Count, Real, Text, Texts };

  Kind kind;
  void (*set)(Arguments& arguments, const std::string& option, const std::string& text);
};

struct OptionRules {
  bool is_required = false;
  std::string_view needs = {};     // one of these others, in the commands that have any
  std::string_view excludes = {};  // others, between spaces
  const char* variable = nullptr;  // of the environment, which gives the default
  std::string_view manifest = {};  // the table of a manifest in which it is a key too
  std::string_view key = {};       // if that is not just its name
  bool is_a_list = false;          // between commas, for which a manifest may have an array
  std::string_view manual = {};    // the page that explains it
};

// One row gives a flag, its help, its key in a manifest and its line in the manual.
struct Option {
  std::string name;      // "--profile", "-o,--output", or "MODEL" for a positional argument
  std::string value;     // how help shows it
  std::string commands;  // between spaces
  Store store;
  std::string help;
  OptionRules rules = {};

  bool is_of(std::string_view command) const { return is_among(command, commands); }
  std::string key() const {
    return rules.key.empty() ? replace_all(name.substr(2), "-", "_") : std::string(rules.key);
  }
};

// In the order in which help lists them, and in which their values are stored.
const std::vector<Option>& option_table();

// The table of docs/commands.md.
std::string options_as_markdown();

}  // namespace lockstep
