#include "harness/replay/second_opinion.hpp"

#include "base/progress.hpp"
#include "harness/findings/cell.hpp"
#include "harness/replay/choice_search.hpp"

namespace lockstep {
namespace {

constexpr double far_past_limit = 4;  // times the limit: no chance explains that

}  // namespace

ReplayedRows second_opinion(const ReplayPlan& plan, size_t index, std::span<const double> ratios) {
  constexpr size_t many_runs = 32;
  const size_t few_rows = 4 + plan.rows_to_judge(index).size() / 16;
  const RowSet failing = RowSet::where(ratios.size(), [&](size_t row) { return ratios[row] > 1; });
  // Across layers the limit allows for this, and so many runs would cost too much.
  if (!plan.span_start(index) || plan.crosses_layers(index) || failing.size() > few_rows ||
      std::ranges::max(ratios) > far_past_limit)
    return {};

  Recomputer recomputer(plan, true);
  recomputer.noisy_runs = many_runs;
  ReplayedRows replayed;
  // From the last on, so that the keys and values are computed only once.
  for (size_t row = ratios.size(); row-- > 0;) {
    if (!failing.contains(row)) continue;
    throw_if_interrupted();
    const RowRange own{row, row + 1};
    const std::vector<RowRange> needed =
        plan.rows_to_compute([&](size_t node) { return node == index ? RowSet(own) : RowSet(); });
    for (size_t node = 0; node < index; ++node) {
      if (needed[node].size() > 0 && !recomputer.holds(node, needed[node]))
        recomputer.hold(node, needed[node]);
    }
    const Matrix actual = plan.read(index, own);
    Replayed& again = replayed[row] = recomputer.replay(index, actual);
    ChoiceSearch(plan, index, recomputer).mend(again, actual);
    const Cell cell =
        compare_elements(again.values.exact[row], actual[row], again.noise[row], noise_limit);
    // Chance may misjudge the noise of a few values, but not that of a whole row.
    const double rms = noise_limit * std::sqrt(cell.squares / static_cast<double>(cell.values));
    if (cell.ratio > 1 || rms > row_rms_limit) return {};
  }
  return replayed;
}

RowSet rows_in_doubt(const ReplayPlan& plan, size_t index, std::span<const double> ratios) {
  const auto is_a_choice = [](const reference::Node& node) {
    return reference::kind_of(node.op) == reference::OpKind::Choice;
  };
  if (!plan.mixes_tokens(index) || !plan.graph[index].stream.empty() ||
      std::ranges::max(ratios) > far_past_limit ||
      std::ranges::none_of(std::span(plan.graph).first(index), is_a_choice))
    return {};
  std::vector<bool> has_cached(ratios.size());  // in its history
  plan.trace->unrecorded_rows().mark_in(has_cached);
  for (size_t row = 0; row < ratios.size(); ++row) {
    if (const auto previous = plan.timeline_of(index).previous(row);
        previous && has_cached[*previous])
      has_cached[row] = true;
  }
  const RowSet readers = RowSet::where(ratios.size(), [&](size_t row) {
                           return has_cached[row];
                         }).intersect(plan.rows_to_judge(index));
  RowSet failing = RowSet::where(ratios.size(), [&](size_t row) { return ratios[row] > 1; });
  const bool are_few = failing.size() <= (readers.size() + 8) / 16;
  return are_few && readers.contains(failing) ? failing : RowSet();
}

}  // namespace lockstep
