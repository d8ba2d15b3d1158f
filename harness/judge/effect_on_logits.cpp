#include "harness/judge/effect_on_logits.hpp"

#include "base/progress.hpp"
#include "harness/compare/drift.hpp"
#include "harness/replay/recomputer.hpp"

namespace lockstep {

std::optional<reports::LogitDrift> effect_on_logits(const ReplayPlan& judged) {
  // The run holds a layer's values for all its rows. So it covers only the first rows, unless the
  // first logits come later than those.
  constexpr size_t usual_rows = 512;
  constexpr size_t most_rows = 4096;
  const size_t logits = judged.index_of({sites::logits});
  if (logits == judged.graph.size() || judged.rows_to_judge(logits).empty()) return {};
  const size_t end = std::max(usual_rows, judged.rows_to_judge(logits).hull().begin + 1);
  if (end > most_rows) return {};
  ReplayOptions options = judged.options;
  const bool was_fed_embeddings = !judged.trace->embedded_rows().empty();
  options.filter = SiteFilter("", was_fed_embeddings ? "embed,logits" : "logits");
  options.rows = options.rows.intersect(RowSet({0, end}));
  const ReplayPlan plan(judged.trace, judged.graph, options);
  if (!plan.unknown_op_behind(logits).empty()) return {};

  const RowSet wanted = plan.rows_to_judge(logits);
  const std::vector<RowRange> computed =
      plan.rows_to_compute([&](size_t index) { return index == logits ? wanted : RowSet(); });
  const std::vector<size_t> last_readers = reference::last_readers(plan.graph);
  Recomputer recomputer(plan, false);
  for (size_t index = 0; index < logits; ++index) {
    throw_if_interrupted();
    if (computed[index].size() > 0) recomputer.hold(index, computed[index]);
    for (const size_t input : plan.graph[index].inputs) {
      if (last_readers[input] == index) recomputer.release(input);
    }
  }
  reports::LogitDrift drift;
  for (const RowRange part : wanted.parts(plan.shape_of(logits).cols()))
    add_logits(recomputer.compute_unseen(logits, part).exact, plan.read(logits, part), drift);
  return drift;
}

}  // namespace lockstep
