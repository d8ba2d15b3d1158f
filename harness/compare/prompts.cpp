#include "harness/compare/prompts.hpp"

#include <fmt/format.h>

#include "harness/findings/tally.hpp"

namespace lockstep {

PromptCheck check_prompts(const Timeline& timeline,
                          const std::vector<std::vector<Token>>& prompts) {
  PromptCheck result;
  if (prompts.empty()) return result;
  std::map<int32_t, std::vector<size_t>> rows_by_sequence;
  for (size_t row = 0; row < timeline.size(); ++row)
    rows_by_sequence[timeline[row].sequence].push_back(row);
  if (rows_by_sequence.size() != prompts.size()) {
    result.gap =
        fmt::format("it has {} sequences for {} prompts", rows_by_sequence.size(), prompts.size());
    return result;
  }
  auto prompt = prompts.begin();
  for (const auto& [sequence, rows] : rows_by_sequence) {
    const std::vector<Token>& due = *prompt++;
    // After a rewind it may serve another request, so the first time that it is long enough counts.
    const auto last = std::ranges::find_if(
        rows, [&](size_t row) { return timeline.depth(row) + 1 >= due.size(); });
    const std::vector<size_t> fed = timeline.history(last != rows.end() ? *last : rows.back());
    const auto [row, token] =
        std::ranges::mismatch(fed, due, {}, [&](size_t one) { return timeline[one].token; });
    if (token == due.end()) continue;
    if (row == fed.end()) {
      result.gap = fmt::format("sequence {} has only {} of its prompt's {} tokens", sequence,
                               fed.size(), due.size());
    } else if (!result.wrong_token) {
      reports::Finding& finding =
          result.wrong_token.emplace(finding_at({sites::tokens}, timeline, *row, "exact"));
      finding.sequence = sequence;
      finding.expected = *token;
      finding.actual = timeline[*row].token;
      finding.ratio = reports::infinite_ratio;
      finding.wrong_rows = 1;
      finding.rows = timeline.size();
    }
  }
  return result;
}

}  // namespace lockstep
