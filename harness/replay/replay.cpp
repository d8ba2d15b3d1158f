#include "harness/replay/replay.hpp"

#include "harness/products/library.hpp"
#include "harness/replay/recomputer.hpp"
#include "harness/support/progress.hpp"

namespace lockstep {
namespace {

// Such an op's rows share their weights or keys, and a library may have computed them.
bool multiplies_matrices(const reference::Node& node) {
  const reference::OpKind kind = reference::kind_of(node.op);
  return kind == reference::OpKind::Product || kind == reference::OpKind::Attention;
}

SiteJudgement judge_rows(const ReplayPlan& plan, size_t index, const RowSet& rows,
                         const Recomputer& recomputer) {
  const reference::Node& node = plan.graph[index];
  const RowShape shape = plan.shape_of(index);
  // For other ops a thread takes a few rows at a time, which stay in its cache until judged.
  const size_t piece_size = multiplies_matrices(node) ? RowSet::large_part : RowSet::small_part;
  Tally tally(node.site, shape, plan.timeline);
  for (const RowRange part : rows.parts(shape.cols())) {
    std::vector<Tally::JudgedRow> judged(part.size());
    const std::vector<RowRange> pieces = RowSet(part).parts(shape.cols(), piece_size);
    recomputer.compute.for_each({0, pieces.size()}, [&](size_t piece) {
      const Matrix actual = plan.read(index, pieces[piece]);
      const Replayed replayed = recomputer.replay(index, actual);
      recomputer.compute.for_each(actual.rows, [&](size_t row) {
        judged[row - part.begin] = tally.judge_row(row, replayed.values.exact[row], actual[row],
                                                   replayed.noise[row], noise_limit);
      });
    });
    for (const Tally::JudgedRow& row : judged) tally.add_row(row);
  }
  return tally.finish("replay");
}

SiteJudgement judge_node(const ReplayPlan& plan, size_t index, const Recomputer& recomputer) {
  const reference::Node& node = plan.graph[index];
  const RowSet rows = plan.rows_to_judge(index);
  if (rows.empty()) return not_recorded(node.site);

  SiteJudgement judgement = judge_rows(plan, index, rows, recomputer);
  // The scalar code has the last word on a divergence that a library found.
  if (judgement.finding && multiplies_matrices(node) && uses_library(recomputer.compute)) {
    Recomputer scalar = recomputer;
    scalar.compute.products = &reference::scalar_products;
    const RowSet failing({judgement.finding_row, judgement.finding_row + 1});
    if (!judge_rows(plan, index, failing, scalar).finding)
      judgement = judge_rows(plan, index, rows, scalar);
  }
  judgement.span_start = plan.span_start(index);
  for (auto* finding : {&judgement.finding, &judgement.largest_rms}) {
    if (!*finding) continue;
    (*finding)->noise = (*finding)->limit / noise_limit;
    if (judgement.span_start) (*finding)->after = place_of(*judgement.span_start);
  }
  return judgement;
}

// Reports list each name where the graph first has it.
void set_order(SiteJudgement& judgement, int order) {
  judgement.result.place.order = order;
  if (judgement.finding) judgement.finding->place.order = order;
  if (judgement.largest_rms) judgement.largest_rms->place.order = order;
}

}  // namespace

std::vector<SiteJudgement> replay(const ReplayPlan& plan) {
  const reference::Graph& graph = plan.graph;
  const std::vector<size_t> last_readers = reference::last_readers(graph);
  std::map<SiteName, int> orders{{sites::tokens, 0}, {sites::positions, 1}};
  std::vector<SiteJudgement> judgements;
  Recomputer recomputer(plan, true);
  Progress progress("replaying");
  for (size_t index = 0; index < graph.size(); ++index) {
    progress.update(static_cast<double>(index) / static_cast<double>(graph.size()));
    const Site site = graph[index].site;
    orders.try_emplace(site.name, static_cast<int>(orders.size()));
    if (plan.options.filter.judges(site) && !plan.is_constant(index))
      set_order(judgements.emplace_back(judge_node(plan, index, recomputer)), orders[site.name]);
    if (plan.is_computed(index)) recomputer.hold(index, {0, plan.timeline.size()});
    for (const size_t input : graph[index].inputs) {
      if (last_readers[input] == index) recomputer.release(input);
    }
  }
  return judgements;
}

}  // namespace lockstep
