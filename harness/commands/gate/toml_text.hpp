#pragma once

#include <toml++/toml.h>

#include "base/error.hpp"

namespace lockstep::gate {

// Where the string that opens at `begin` has ended.
inline size_t end_of_string(std::string_view text, size_t begin) {
  const char quote = text[begin];
  const std::string triple(3, quote);
  const std::string_view mark = text.substr(begin, text.substr(begin).starts_with(triple) ? 3 : 1);
  size_t at = begin + mark.size();
  while (at < text.size() && !text.substr(at).starts_with(mark))
    at += quote == '"' && text[at] == '\\' ? 2 : 1;
  // A string in triple quotes may end in one or two quotes of its own.
  return std::min(mark.size() == 3 ? text.find_first_not_of(quote, at) : at + 1, text.size());
}

// The library limits how deep brackets nest, but not dotted keys, and it recurses over both.
inline toml::table parse_toml(std::string_view text) {
  constexpr size_t most_dots = 16;
  size_t dots = 0;
  for (size_t at = 0; at < text.size();) {
    const char next = text[at];
    if (next == '\n' || next == '=' || next == ',') dots = 0;
    if (next == '.' && ++dots > most_dots) {
      throw Error("line {}: a key has more than {} dots",
                  1 + std::ranges::count(text.substr(0, at), '\n'), most_dots);
    }
    at = next == '"' || next == '\'' ? end_of_string(text, at)
         : next == '#'               ? text.find('\n', at)
                                     : at + 1;
  }
  try {
    return toml::parse(text);
  } catch (const toml::parse_error& error) {
    throw Error("line {}: {}", error.source().begin.line, error.description());
  }
}

}  // namespace lockstep::gate
