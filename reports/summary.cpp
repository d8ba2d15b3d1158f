#include "reports/summary.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <utility>

namespace lockstep::reports {
namespace {

constexpr size_t most_summary_lines = 24;  // as text, with an empty line between blocks

// Where there may be any number of lines, these few stand for them.
void add_some(std::vector<Line> more, size_t most, std::vector<Line>& lines) {
  if (const size_t count = more.size(); count > most) {
    more.resize(most);
    more.back() = {"", fmt::format("and {} more", count + 1 - most)};
  }
  lines.insert(lines.end(), more.begin(), more.end());
}

// The cases of a gate and the invariants, unless they simply pass.
std::vector<Line> notable_checks(const Verdict& verdict) {
  std::vector<Check> checks = checks_of(verdict);
  for (size_t i = checks.size(); i-- > 0;) {
    const bool warns = verdict.gate && !verdict.gate->cases[i].verdict.warnings.empty();
    if (checks[i].status == CheckStatus::Pass && !warns)
      checks.erase(checks.begin() + static_cast<ptrdiff_t>(i));
  }
  std::ranges::stable_partition(checks, &Check::fails);
  std::vector<Line> lines;
  lines.reserve(checks.size());
  for (const Check& check : checks)
    lines.push_back({std::string(name_of(check.status)), check.name + ": " + check.note});
  return lines;
}

std::vector<Block> brief_blocks(const Verdict& verdict) {
  std::vector<Block> blocks = conclusions_of(verdict);
  if (verdict.outcome == Outcome::Pass) blocks.resize(1);
  for (Block& block : blocks) std::erase_if(block.lines, std::mem_fn(&Line::is_a_detail));
  std::vector<Line>& lines = blocks.front().lines;
  if (verdict.outcome == Outcome::Pass && verdict.replies && verdict.logit_drift && verdict.sees)
    lines.front().text += fmt::format("; the KL from the reference, {:.2g}, is rounding",
                                      verdict.logit_drift->mean_kl);
  constexpr size_t most_of_a_kind = 6;
  if (verdict.gate) add_some(std::exchange(lines, {}), most_of_a_kind, lines);
  add_some(notable_checks(verdict), most_of_a_kind, lines);
  if (verdict.gate) {
    if (const GateCase* first = verdict.gate->first_diverged())
      std::ranges::move(brief_blocks(first->verdict), std::back_inserter(blocks));
  } else if (verdict.outcome == Outcome::Diverged || !verdict.invariants.empty() || verdict.sweep) {
    // Of a pass, only these notes say what was found or left out.
    std::vector<Line> notes;
    notes.reserve(verdict.notes.size());
    for (const std::string& note : verdict.notes) notes.push_back({"note", note});
    add_some(notes, most_of_a_kind / 2, lines);
  }
  return blocks;
}

size_t lines_in(const std::vector<Block>& blocks) {
  size_t count = blocks.size() - 1;
  for (const Block& block : blocks) count += 1 + block.lines.size();
  return count;
}

}  // namespace

std::vector<Block> summary_of(const Verdict& verdict) {
  std::vector<Block> blocks = brief_blocks(verdict);
  const size_t room = most_summary_lines - (verdict.next.empty() ? 0 : 1);
  const bool is_cut = lines_in(blocks) > room;
  // The last lines matter least. One is kept free to say that they are gone.
  while (is_cut && lines_in(blocks) >= room) {
    if (!blocks.back().lines.empty()) blocks.back().lines.pop_back();
    if (blocks.back().lines.empty()) blocks.pop_back();
  }
  if (is_cut) blocks.back().lines.push_back({"", "(the full verdict has more)"});
  if (!verdict.next.empty()) blocks.front().lines.push_back({"next", verdict.next});
  return blocks;
}

}  // namespace lockstep::reports
