#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <string>
#include <string_view>

namespace lockstep::reports {

struct Palette {
  bool enabled = false;

  std::string good(std::string_view text) const { return paint("1;32", text); }
  std::string bad(std::string_view text) const { return paint("1;31", text); }
  std::string doubtful(std::string_view text) const { return paint("33", text); }
  std::string strong(std::string_view text) const { return paint("1", text); }

  std::string paint(std::string_view code, std::string_view text) const {
    return enabled ? fmt::format("\033[{}m{}\033[0m", code, text) : std::string(text);
  }
};

}  // namespace lockstep::reports
