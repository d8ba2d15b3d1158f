#include "harness/judge/by_replay.hpp"

#include "base/error.hpp"
#include "harness/causes/explain.hpp"
#include "harness/findings/by_axis.hpp"
#include "harness/judge/effect_on_logits.hpp"
#include "harness/judge/notes.hpp"
#include "harness/judge/provenance.hpp"
#include "harness/replay/rank_nodes.hpp"
#include "model/vocabulary.hpp"

namespace lockstep {
namespace {

// Consecutive layers, as evenly as they divide. What is before them goes with the first layer, and
// what is after them with the last.
RowRange nodes_of(const reports::Shard& shard, const reference::Graph& graph) {
  std::vector<size_t> starts{0};  // by layer, and then the end
  for (size_t index = 0; index < graph.size(); ++index) {
    while (graph[index].site.layer >= std::ssize(starts)) starts.push_back(index);
  }
  const size_t layers = starts.size();
  starts.push_back(graph.size());
  return {starts[layers * (shard.index - 1) / shard.count],
          starts[layers * shard.index / shard.count]};
}

// With nodes for what ranks gave, and without the ops whose past the trace cannot give.
reference::Graph graph_for(const Trace& trace, const reference::Graph& of_model) {
  const bool lacks_the_past = is_of_tokens(of_model) && trace.timeline.start_in_the_middle();
  reference::Graph graph = with_nodes_of_ranks(of_model, trace);
  for (reference::Node& node : graph) {
    bool needs_the_past = node.type.has(reference::AxisMark::Key);
    for (size_t i = 0; i < node.inputs.size(); ++i)
      needs_the_past |= reference::reads_of(node.op, i) == reference::Reads::EarlierRowsToo;
    if (!needs_the_past || (!lacks_the_past && trace.info.unmodelled.empty())) continue;
    node.op =
        reference::Unknown{lacks_the_past ? "the tokens before the trace" : trace.info.unmodelled};
    node.inputs.clear();
  }
  return graph;
}

}  // namespace

PreparedReplay::PreparedReplay(const reference::Graph& graph, const Trace& trace,
                               const JudgeOptions& options, const RowSet& rows)
    : numerics(resolve_numerics(trace, options)),
      aligned(trace, resolve_qk_order(trace, options.qk_order, graph.qk_order), graph.qk_order),
      how{options.filter,
          rows,
          numerics.numerics,
          {options.threads,
           options.products != nullptr ? options.products : &reference::scalar_products},
          options.audits},
      plan(aligned, graph_for(trace, graph), how) {
  if (!trace.info.unmodelled.empty() && !options.allow_partial) {
    throw Error(
        "trace '{}': the engine was given {}, which the reference does not model; "
        "--allow-partial judges all but attention",
        trace.name, trace.info.unmodelled);
  }
  std::vector<Token> tokens;
  for (const RowInfo& row : trace.timeline.rows()) tokens.push_back(row.token);
  concerning(fmt::format("trace '{}'", trace.name),
             [&] { require_in_vocabulary(tokens, vocab_of(graph)); });
  for (const reference::Node& node : graph) {
    if (graph.origin.maker.empty() && reference::reads_cache(node.op))
      how.numerics.cache.validate(graph[node.inputs[1]].type.row().cols(),
                                  reference::layers_of(graph));
  }
  if (!how.numerics.weights) return;
  weight_grid = find_weight_grid(aligned, plan.graph, how);
  how.numerics.weights = weight_grid->scheme;
}

std::vector<SiteJudgement> judge_by_replay(reports::Verdict& verdict, Coverage& coverage,
                                           const reference::Graph& graph, const Trace& trace,
                                           const JudgeOptions& options, const RowSet& rows) {
  const PreparedReplay prepared(graph, trace, options, rows);
  const ReplayPlan& plan = prepared.plan;
  Portion portion;
  if (options.shard) portion.nodes = nodes_of(*options.shard, plan.graph);
  if (options.sample) {
    portion.rows = options.sample->rows_of(trace.timeline);
    verdict.notes.push_back(
        fmt::format("--rows judged a sample of {} of the {} rows, with --seed {}",
                    portion.rows->size(), trace.timeline.size(), options.sample->seed));
  }
  coverage.open_tensors(plan, portion);
  std::vector<SiteJudgement> sites = replay(plan, portion);
  if (options.names_causes) {
    name_causes(plan, sites);
    fail_explained_rows(plan, sites);
  }

  const bool has_diverged = std::ranges::any_of(
      sites, [](const SiteJudgement& site) { return site.finding.has_value(); });
  // A rerun that seeks no cause is dropped if it diverges, so it needs no effect either.
  if (options.measures_effect && options.names_causes && !options.shard && is_of_tokens(graph) &&
      has_diverged)
    verdict.logit_drift = effect_on_logits(plan);

  name_ranks(plan, sites);
  for (SiteJudgement& site : sites) {
    if (site.finding)
      place_by_axes(plan.graph[plan.index_of(site.site)].type, site.lane_ratios, *site.finding);
  }
  verdict.method = "replay";
  enter_origin_of_graph(verdict, coverage.ledger, trace, graph.origin, has_diverged);
  enter_origin_of_tensors(verdict, coverage.ledger, trace, options.filter, sites);
  verdict.products = prepared.how.compute.products->name();
  verdict.numerics = prepared.numerics.used;
  add_notes(verdict, prepared, sites);
  return sites;
}

}  // namespace lockstep
