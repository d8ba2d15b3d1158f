#include "harness/replay/second_opinion.hpp"

#include "harness/findings/cell.hpp"
#include "harness/replay/choice_search.hpp"
#include "harness/support/progress.hpp"

namespace lockstep {

ReplayedRows second_opinion(const ReplayPlan& plan, size_t index, std::span<const double> ratios) {
  constexpr size_t many_runs = 32;
  constexpr double far = 4;  // times the limit
  const size_t few_rows = 4 + plan.rows_to_judge(index).size() / 16;
  const RowSet failing = RowSet::where(ratios.size(), [&](size_t row) { return ratios[row] > 1; });
  // Across layers the limit allows for this, and so many runs would cost too much.
  if (!plan.span_start(index) || plan.crosses_layers(index) || failing.size() > few_rows ||
      std::ranges::max(ratios) > far)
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

}  // namespace lockstep
