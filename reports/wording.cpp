#include "reports/wording.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <utf8proc.h>

namespace lockstep::reports {
namespace {

// Joins the runs of numbers that rise by `stride`, each written by describe(first, length).
template <typename Describe>
std::string join_runs(const std::vector<size_t>& numbers, size_t stride, const Describe& describe) {
  std::vector<std::string> runs;
  for (size_t first = 0, end = 0; first < numbers.size(); first = end) {
    while (end < numbers.size() && numbers[end] == numbers[first] + (end - first) * stride) ++end;
    runs.push_back(end - first == 1 ? std::to_string(numbers[first])
                                    : describe(numbers[first], end - first));
  }
  return fmt::format("{}", fmt::join(runs, ", "));
}

// Controls, line breaks, marks that reverse the text after them, and what XML forbids.
bool is_unprintable(int32_t code_point) {
  return utf8proc_category(code_point) == UTF8PROC_CATEGORY_CC ||
         (code_point >= 0x2028 && code_point <= 0x202E) ||
         (code_point >= 0x2066 && code_point <= 0x2069) || code_point == 0xFFFE ||
         code_point == 0xFFFF;
}

}  // namespace

std::string printable(std::string_view bytes, std::string_view kept) {
  std::string text;
  while (!bytes.empty()) {
    int32_t code_point = 0;
    const auto length = utf8proc_iterate(reinterpret_cast<const uint8_t*>(bytes.data()),
                                         std::ssize(bytes), &code_point);
    const bool control = length < 0 || is_unprintable(code_point);
    const bool plain = !control || kept.find(bytes[0]) != std::string_view::npos;
    const size_t taken = control ? 1 : static_cast<size_t>(length);
    if (plain) {
      text += bytes.substr(0, taken);
    } else {
      text += bytes[0] == '\n' ? "\\n" : fmt::format("\\x{:02x}", static_cast<uint8_t>(bytes[0]));
    }
    bytes.remove_prefix(taken);
  }
  return text;
}

std::string markup_text(std::string_view bytes, std::string_view kept) {
  std::string text;
  for (const char letter : printable(bytes, kept)) {
    const bool is_special = std::string_view("<>&\"'").find(letter) != std::string_view::npos;
    text += is_special ? fmt::format("&#{};", static_cast<int>(letter)) : std::string(1, letter);
  }
  return text;
}

std::string labelled(std::string_view label, std::string_view text) {
  return fmt::format("  {:<11}{}\n", label, printable(text));
}

std::string number_ranges(const std::vector<size_t>& numbers) {
  return join_runs(numbers, 1, [](size_t first, size_t length) {
    return fmt::format("{}-{}", first, first + length - 1);
  });
}

std::string step_sizes(const std::vector<size_t>& steps) {
  return join_runs(steps, 0,
                   [](size_t size, size_t length) { return fmt::format("{} x {}", size, length); });
}

std::string counted(size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace lockstep::reports
