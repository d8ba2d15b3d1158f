#include "harness/causes/scope.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "harness/causes/suspect.hpp"

namespace lockstep {
namespace {

using Stretches = std::vector<reports::Stretch>;

std::vector<bool> both(std::vector<bool> a, const std::vector<bool>& b) {
  if (a.empty()) return b;
  for (size_t i = 0; i < b.size(); ++i) a[i] = a[i] && b[i];
  return a;
}

// The gaps between many stretches are chance.
Stretches without_chance_gaps(const Stretches& stretches) {
  constexpr size_t most = 8;
  return stretches.size() <= most ? stretches
                                  : Stretches{{stretches.front().first, stretches.back().last}};
}

bool is_within(const Stretches& stretches, size_t place) {
  return std::ranges::any_of(
      stretches, [&](reports::Stretch one) { return one.first <= place && place <= one.last; });
}

std::string stretches_in_words(std::string_view noun, const Stretches& stretches) {
  std::vector<std::string> parts;
  for (const auto& [first, last] : stretches) parts.push_back(in_words({first, last + 1}));
  const bool is_one = stretches.size() == 1 && stretches[0].first == stretches[0].last;
  return fmt::format("{}{} {}", noun, is_one ? "" : "s", fmt::join(parts, ", "));
}

template <typename Number>
Stretches stretches_of(const std::vector<Number>& numbers) {
  Stretches stretches;
  for (const Number number : numbers) {
    const auto next = static_cast<size_t>(number);
    if (stretches.empty() || stretches.back().last + 1 != next) stretches.push_back({next, next});
    stretches.back().last = next;
  }
  return stretches;
}

bool is_in_phase(std::string_view phase, const Timeline& timeline, size_t row) {
  const RowRange step = timeline.step_of(row);
  const bool is_first = timeline.depth(step.begin) == 0;
  const bool is_single = !is_first && step.size() == 1;
  return phase == "cached" ? !is_first : (phase == "decode") == is_single;
}

template <typename Holds>
std::vector<bool> where(size_t count, const Holds& holds) {
  std::vector<bool> flags(count);
  for (size_t i = 0; i < count; ++i) flags[i] = holds(i);
  return flags;
}

}  // namespace

Cells Cells::operator&(const Cells& other) const {
  return {both(rows, other.rows), both(columns, other.columns)};
}

Scope scope_of(const reports::Finding& finding, const Timeline& timeline) {
  if (!finding.pattern) return {};
  const reports::Pattern& pattern = *finding.pattern;
  const size_t width = pattern.width;
  const size_t cols = std::max<size_t>(finding.head_count, 1) * width;
  Scope scope;
  const auto by_column = [&](std::string_view noun, const Stretches& stretches,
                             const auto& place_of) {
    scope.push_back(
        {stretches_in_words(noun, stretches),
         {{}, where(cols, [&](size_t i) { return is_within(stretches, place_of(i)); })}});
  };
  const auto by_row = [&](std::string_view noun, const Stretches& stretches, const auto& place_of) {
    scope.push_back({stretches_in_words(noun, stretches), {where(timeline.size(), [&](size_t i) {
                       return is_within(stretches, place_of(i));
                     })}});
  };
  by_column("column", without_chance_gaps(pattern.columns), [&](size_t i) { return i % width; });
  by_row("position", without_chance_gaps(pattern.positions),
         [&](size_t row) { return timeline.depth(row); });
  by_column("head", stretches_of(finding.heads), [&](size_t i) { return i / width; });
  scope.push_back({fmt::format("{} steps", pattern.phase),
                   {where(timeline.size(),
                          [&](size_t row) {
                            return !pattern.phase.empty() &&
                                   is_in_phase(pattern.phase, timeline, row);
                          })},
                   true});
  by_row("sequence", stretches_of(pattern.sequences),
         [&](size_t row) { return static_cast<size_t>(timeline[row].sequence); });
  std::erase_if(scope, [](const Restriction& one) {
    const std::vector<bool>& flags = one.cells.rows.empty() ? one.cells.columns : one.cells.rows;
    return std::ranges::count(flags, true) == 0 || std::ranges::count(flags, false) == 0;
  });
  return scope;
}

Cells cells_of(const Scope& scope) {
  Cells cells;
  for (const Restriction& one : scope) cells = cells & one.cells;
  return cells;
}

}  // namespace lockstep
