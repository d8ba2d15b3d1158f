#include "harness/replay/expert_blame.hpp"

#include <set>

#include "harness/findings/groups.hpp"

namespace lockstep {
namespace {

constexpr size_t no_expert = INT32_MAX;  // stands for a recorded id that is no index

// The choice by which experts multiplied on the way from the recorded sites, if there is just one.
std::optional<size_t> choice_behind(const ReplayPlan& plan, size_t index) {
  std::set<size_t> span{index};
  std::set<size_t> choices;
  for (auto node = span.rbegin(); node != span.rend(); ++node) {
    const reference::Node& own = plan.graph[*node];
    if (reference::kind_of(own.op) == reference::OpKind::Experts) choices.insert(own.inputs[1]);
    for (const size_t input : own.inputs) {
      if (plan.is_computed(input)) span.insert(input);
    }
  }
  return choices.size() == 1 ? std::optional(*choices.begin()) : std::nullopt;
}

struct Usage {
  std::set<size_t> wrong_rows;
  size_t rows = 0;
};

}  // namespace

RowsByExpert rows_by_expert(const ReplayPlan& plan, size_t index, const Recomputer& recomputer,
                            const RowSet& judged) {
  const auto choice = choice_behind(plan, index);
  if (!choice) return {};
  RowsByExpert chosen;
  for (const RowRange run : judged.runs()) {
    const Matrix ids = recomputer.values_of(*choice, run);
    for (size_t row = run.begin; row < run.end; ++row) {
      for (const double id : ids[row]) chosen[reference::place_of(id, no_expert)].push_back(row);
    }
  }
  return chosen;
}

reports::Breakdown by_expert(const RowsByExpert& chosen, std::span<const double> row_ratios) {
  GroupTally groups;
  for (const auto& [expert, rows] : chosen) {
    if (expert == no_expert) continue;
    for (const size_t row : rows) groups.add(static_cast<int64_t>(expert), row_ratios[row]);
  }
  return groups.finish("expert");
}

std::vector<size_t> experts_to_blame(const RowsByExpert& chosen, const RowSet& judged,
                                     std::span<const double> row_ratios) {
  // An expert with a small weight in a row may be wrong there unseen.
  constexpr double least_wrong_share = 0.6;
  constexpr double greatest_chance = 0.01;
  std::map<size_t, Usage> usage;
  for (const auto& [expert, rows] : chosen) {
    usage[expert].rows = rows.size();
    for (const size_t row : rows) {
      if (row_ratios[row] > 1) usage[expert].wrong_rows.insert(row);
    }
  }
  const auto wrong = static_cast<size_t>(
      std::ranges::count_if(row_ratios, [](double ratio) { return ratio > 1; }));
  const auto used = static_cast<double>(usage.size());
  std::erase_if(usage, [&](const auto& one) {
    const auto& [wrong_rows, rows] = one.second;
    return static_cast<double>(wrong_rows.size()) < least_wrong_share * static_cast<double>(rows);
  });
  std::vector<size_t> experts;
  size_t explained = 0;
  double suspect_rows = 0;
  while (explained < wrong && !usage.empty()) {
    const auto worst = usage.extract(std::ranges::max_element(
        usage, {}, [](const auto& one) { return one.second.wrong_rows.size(); }));
    experts.push_back(worst.key());
    explained += worst.mapped().wrong_rows.size();
    suspect_rows += static_cast<double>(worst.mapped().rows);
    for (auto& [id, other] : usage)
      std::erase_if(other.wrong_rows,
                    [&](size_t row) { return worst.mapped().wrong_rows.contains(row); });
  }
  // That all the wrong rows fall among those of some such set of experts, if they fall at random.
  double chance = std::pow(used, experts.size());
  for (size_t row = 0; row < wrong; ++row)
    chance *= (suspect_rows - static_cast<double>(row)) / static_cast<double>(judged.size() - row);
  if (explained < wrong || chance > greatest_chance) return {};
  std::ranges::sort(experts);
  return experts;
}

}  // namespace lockstep
