#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <stdexcept>
#include <string_view>
#include <utility>

namespace lockstep {

// Anything that stops a judgement. The message is one line that names the cause.
class Error : public std::runtime_error {
 public:
  template <typename... Args>
  explicit Error(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

// The input is sound, but uses something that this code lacks.
class Unsupported : public Error {
 public:
  using Error::Error;
};

// Runs `work`, and puts `subject` (usually a file's name) before the message of any error.
template <typename Work>
auto concerning(std::string_view subject, const Work& work) {
  try {
    return work();
  } catch (const Unsupported& error) {
    throw Unsupported("{}: {}", subject, error.what());
  } catch (const std::exception& error) {
    throw Error("{}: {}", subject, error.what());
  }
}

}  // namespace lockstep
