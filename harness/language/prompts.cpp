#include "harness/language/prompts.hpp"

#include <fmt/format.h>

#include <set>

#include "harness/findings/tally.hpp"

namespace lockstep {
namespace {

// With the rows that it takes from others, and up to a reset, after which it serves another
// request.
std::set<size_t> rows_of_first_request(const Timeline& timeline, int32_t sequence, size_t length) {
  std::set<size_t> rows;
  size_t longest = 0;
  for (size_t row = 0; row < timeline.size(); ++row) {
    if (timeline[row].sequence != sequence) continue;
    if (timeline.depth(row) == 0 && longest >= length) break;
    longest = std::max(longest, timeline.depth(row) + 1);
    for (std::optional one = row; one && rows.insert(*one).second;) one = timeline.previous(*one);
  }
  return rows;
}

struct Agreement {
  size_t length = 0;  // of the longest start of the ids that the sequence has
  std::optional<reports::Finding> wrong_token = {};
  size_t wrong_row = SIZE_MAX;
};

Agreement agreement_of(const Trace& trace, int32_t sequence, std::span<const Token> due) {
  const Timeline& timeline = trace.timeline;
  std::map<size_t, Token> choices;
  for (const Sample& sample : trace.samples) choices[sample.row] = sample.token;
  Agreement result;
  std::set<size_t> agreeing;
  size_t wrong_rows = 0;
  for (const size_t row : rows_of_first_request(timeline, sequence, due.size())) {
    const size_t depth = timeline.depth(row);
    const auto previous = timeline.previous(row);
    if (depth >= due.size()) continue;
    const bool is_right = timeline[row].token == due[depth];
    wrong_rows += is_right ? 0 : 1;
    if (previous && !agreeing.contains(*previous)) continue;
    if (is_right) {
      agreeing.insert(row);
      const bool chose_the_last =
          depth + 2 == due.size() && choices.contains(row) && choices[row] == due.back();
      const size_t length = depth + (chose_the_last ? 2 : 1);
      if (length > result.length) result = {length};
    } else if (depth == result.length) {
      result.wrong_row = row;
    }
  }
  if (result.wrong_row == SIZE_MAX) return result;
  reports::Finding& finding =
      result.wrong_token.emplace(finding_at({sites::tokens}, timeline, result.wrong_row, "exact"));
  finding.sequence = sequence;
  finding.expected = due[result.length];
  finding.actual = timeline[result.wrong_row].token;
  finding.ratio = reports::infinite_ratio;
  finding.wrong_rows = wrong_rows;
  finding.rows = timeline.size();
  return result;
}

}  // namespace

InputCheck check_input(const Trace& trace, std::span<const Token> input) {
  const Timeline& timeline = trace.timeline;
  const Agreement agreement = agreement_of(trace, timeline[0].sequence, input);
  std::vector<bool> differs(timeline.size());
  for (size_t row = 0; row < timeline.size(); ++row) {
    const auto previous = timeline.previous(row);
    differs[row] = row == agreement.wrong_row || (previous && differs[*previous]);
  }
  InputCheck result{agreement.wrong_token,
                    RowSet::where(timeline.size(), [&](size_t row) { return !differs[row]; })};
  if (agreement.length < input.size()) {
    result.gap = fmt::format("it lacks the last {} of the input's {} tokens",
                             input.size() - agreement.length, input.size());
  }
  return result;
}

InputCheck check_prompts(const Trace& trace, const std::vector<std::vector<Token>>& prompts) {
  InputCheck result{{}, trace.all_rows()};
  if (prompts.empty()) return result;
  std::set<int32_t> sequences;
  for (const RowInfo& row : trace.timeline.rows()) sequences.insert(row.sequence);
  if (sequences.size() != prompts.size()) {
    result.gap =
        fmt::format("it has {} sequences for {} prompts", sequences.size(), prompts.size());
    return result;
  }
  auto prompt = prompts.begin();
  for (const int32_t sequence : sequences) {
    const std::vector<Token>& due = *prompt++;
    const Agreement agreement = agreement_of(trace, sequence, due);
    if (!result.wrong_token) result.wrong_token = agreement.wrong_token;
    if (agreement.length < due.size()) {
      result.gap = fmt::format("sequence {} has only {} of its prompt's {} tokens", sequence,
                               agreement.length, due.size());
    }
  }
  return result;
}

}  // namespace lockstep
