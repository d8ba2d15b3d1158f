#include "base/text.hpp"

#include <charconv>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <numeric>

#include "base/error.hpp"

namespace lockstep {
namespace {

constexpr size_t longest_quote = 40;

}  // namespace

std::vector<std::string_view> split(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> parts;
  for (size_t begin = text.find_first_not_of(separators); begin != std::string_view::npos;) {
    const size_t end = text.find_first_of(separators, begin);
    parts.push_back(text.substr(begin, end - begin));
    begin = text.find_first_not_of(separators, end);
  }
  return parts;
}

bool is_among(std::string_view word, std::string_view words) {
  return std::ranges::count(split(words, " "), word) > 0;
}

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (size_t hit = 0; !from.empty() && (hit = text.find(from)) != std::string_view::npos;) {
    result.append(text.substr(0, hit)).append(to);
    text.remove_prefix(hit + from.size());
  }
  return result.append(text);
}

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> costs(b.size() + 1);
  std::iota(costs.begin(), costs.end(), 0);
  for (const char letter : a) {
    size_t diagonal = costs[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t replace = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = costs[j];
      costs[j] = std::min({replace, costs[j] + 1, costs[j - 1] + 1});
    }
  }
  return costs.back();
}

size_t parse_count(std::string_view text, std::string_view what) {
  int32_t value = 0;
  const auto [end, status] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (status != std::errc() || end != text.data() + text.size() || value < 0) {
    throw Error("{} '{}' is not a whole number from 0 to {}", what, text.substr(0, longest_quote),
                INT32_MAX);
  }
  return static_cast<size_t>(value);
}

std::pair<size_t, size_t> parse_range(std::string_view text, std::string_view what) {
  const size_t dash = text.find('-', 1);
  const size_t first = parse_count(text.substr(0, dash), what);
  const size_t last =
      dash == std::string_view::npos ? first : parse_count(text.substr(dash + 1), what);
  if (last < first) throw Error("the {} range '{}' runs backwards", what, text);
  return {first, last};
}

double parse_real(std::string_view text, std::string_view what) {
  // Apple's from_chars takes no reals.
  const std::string ended(text);
  char* end = nullptr;
  const double value = std::strtod(ended.c_str(), &end);
  if (ended.empty() || end != ended.c_str() + ended.size() || !std::isfinite(value)) {
    throw Error("{} '{}' is not a finite number", what, text.substr(0, longest_quote));
  }
  return value;
}

}  // namespace lockstep
