#include "harness/language/pairing.hpp"

#include <tuple>

#include "harness/findings/tally.hpp"

namespace lockstep {
namespace {

using Key = std::tuple<int32_t, int32_t, size_t>;  // sequence, position, occurrence

std::vector<Key> keys_of(const Timeline& timeline) {
  std::map<std::pair<int32_t, int32_t>, size_t> seen;
  std::vector<Key> keys;
  for (const RowInfo& row : timeline.rows()) {
    keys.emplace_back(row.sequence, row.position, seen[{row.sequence, row.position}]++);
  }
  return keys;
}

// Keeps the earlier of `first` and a wrong integer at `row`.
void note_wrong_integer(std::optional<reports::Finding>& first, SiteName site,
                        const Timeline& timeline, size_t row, double expected, double actual) {
  reports::Finding finding = finding_at({site}, timeline, row, "exact");
  finding.expected = expected;
  finding.actual = actual;
  finding.ratio = reports::infinite_ratio;
  finding.wrong_rows = first ? first->wrong_rows + 1 : 1;
  finding.rows = timeline.size();
  const auto order = [&](const reports::Finding& one) {
    return std::pair(site == sites::positions ? one.expected : one.position, one.sequence);
  };
  if (!first || order(finding) < order(*first)) first = finding;
  first->wrong_rows = finding.wrong_rows;
}

}  // namespace

Pairing::Pairing(const Timeline& expected, const Timeline& actual) {
  std::map<Key, size_t> expected_rows;
  for (const Key& key : keys_of(expected)) expected_rows.emplace(key, expected_rows.size());
  const std::vector<Key> keys = keys_of(actual);
  std::vector<bool> differs(actual.size());
  std::vector<std::optional<size_t>> partners(actual.size());
  for (size_t row = 0; row < actual.size(); ++row) {
    const auto previous = actual.previous(row);
    differs[row] = previous && differs[*previous];
    const auto found = expected_rows.find(keys[row]);
    if (found == expected_rows.end()) {
      ++only_actual;
    } else if (const size_t partner = found->second; expected[partner].token != actual[row].token) {
      differs[row] = true;
      note_wrong_integer(token_difference, sites::tokens, actual, row, expected[partner].token,
                         actual[row].token);
    } else if (!differs[row] &&
               expected.previous(partner) == (previous ? partners[*previous] : std::nullopt)) {
      partners[row] = partner;
      comparable.emplace_back(partner, row);
    }
    if (!differs[row]) before_difference.add(row);
  }
  only_expected = expected.size() - (actual.size() - only_actual);
}

std::vector<PairedRows> Pairing::parts(const RowSet& expected, const RowSet& actual,
                                       size_t cols) const {
  std::vector<PairedRows> parts;
  for (const auto& [expected_row, actual_row] : comparable) {
    if (!expected.contains(expected_row) || !actual.contains(actual_row)) continue;
    const bool continues =
        !parts.empty() && parts.back().actual.end == actual_row &&
        parts.back().expected().end == expected_row &&
        parts.back().actual.size() < RowSet::rows_per_part(cols, RowSet::small_part);
    if (!continues) parts.push_back({{actual_row, actual_row}, expected_row});
    ++parts.back().actual.end;
  }
  return parts;
}

std::optional<reports::Finding> find_position_fault(const Timeline& timeline) {
  std::optional<reports::Finding> first;
  for (size_t row = 0; row < timeline.size(); ++row) {
    const auto due = static_cast<double>(timeline.depth(row));
    if (timeline[row].position != due) {
      note_wrong_integer(first, sites::positions, timeline, row, due, timeline[row].position);
    }
  }
  return first;
}

}  // namespace lockstep
