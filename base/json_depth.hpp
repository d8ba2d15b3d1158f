#pragma once

#include <string_view>

#include "base/error.hpp"

namespace lockstep {

// The JSON library has no such limit, and copies and prints a value by recursion.
inline void require_shallow_json(std::string_view text) {
  constexpr int deepest = 64;
  int depth = 0;
  bool is_quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') is_quoted = !is_quoted;
    if (is_quoted) {
      i += text[i] == '\\' ? 1 : 0;
    } else if (text[i] == ']' || text[i] == '}') {
      if (--depth < 0) return;  // the parser stops here
    } else if ((text[i] == '[' || text[i] == '{') && ++depth > deepest) {
      throw Error("the JSON is nested past the limit of {} levels", deepest);
    }
  }
}

}  // namespace lockstep
