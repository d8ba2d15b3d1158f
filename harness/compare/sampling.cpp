#include "harness/compare/sampling.hpp"

#include <fmt/format.h>

#include "harness/findings/tally.hpp"

namespace lockstep {

std::optional<WrongSample> find_wrong_sample(const Trace& trace, size_t vocab,
                                             std::vector<std::string>& notes) {
  const Site site{sites::logits};
  const RowSet held = trace.rows_of(site);
  size_t unchecked = 0;
  for (const auto& [row, token] : trace.samples) {
    if (!held.contains(row)) {
      ++unchecked;
      continue;
    }
    std::vector<double> logits = trace.read(site, {row, row + 1}).values;
    logits.resize(std::min(logits.size(), vocab));
    const auto top = std::ranges::max_element(logits);
    // Any of several equal logits will do.
    if (token >= 0 && token < std::ssize(logits) && logits[static_cast<size_t>(token)] == *top)
      continue;
    reports::Finding finding = finding_at({sites::tokens}, trace.timeline, row, "exact");
    ++finding.position;
    finding.token = token;
    finding.expected = static_cast<double>(top - logits.begin());
    finding.actual = token;
    finding.ratio = reports::infinite_ratio;
    finding.wrong_rows = 1;
    finding.rows = trace.samples.size();
    notes.push_back(fmt::format("step {} sampled id {}, but its own logits put id {} on top",
                                finding.step, token, finding.expected));
    return WrongSample{finding, row};
  }
  if (unchecked > 0)
    notes.push_back(
        fmt::format("sampled ids that have no logits to be checked against: {}", unchecked));
  return std::nullopt;
}

}  // namespace lockstep
