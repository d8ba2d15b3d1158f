#include "harness/replay/replay.hpp"

#include <atomic>

#include "base/progress.hpp"
#include "harness/numerics/quantising.hpp"
#include "harness/replay/site_replay.hpp"
#include "harness/trace/sampled.hpp"

namespace lockstep {
namespace {

// By node, those that are no longer needed after it. Trying a choice computes again from its
// inputs.
std::vector<std::vector<size_t>> released_after(const ReplayPlan& plan) {
  std::vector<size_t> needed_until = reference::last_readers(plan.graph);
  std::vector<std::vector<size_t>> released(plan.graph.size());
  for (size_t index = plan.graph.size(); index-- > 0;) {
    released[needed_until[index]].push_back(index);
    if (!plan.follows_open_choice(index)) continue;
    for (const size_t input : plan.graph[index].inputs)
      needed_until[input] = std::max(needed_until[input], needed_until[index]);
  }
  return released;
}

RowSet rows_of(const Portion& portion, const ReplayPlan& plan, size_t index) {
  if (index < portion.nodes.begin || index >= portion.nodes.end) return {};
  return portion.rows && plan.graph[index].stream.empty()
             ? plan.rows_to_judge(index).intersect(*portion.rows)
             : plan.rows_to_judge(index);
}

// Calls on_node() before each node of the portion.
std::vector<SiteJudgement> replay_in_order(const ReplayPlan& plan, const Portion& portion,
                                           const Timeline& run,
                                           const std::vector<std::vector<size_t>>& released,
                                           std::span<const size_t> sublayers,
                                           const std::function<void()>& on_node) {
  const std::vector<RowRange> computed =
      plan.rows_to_compute([&](size_t index) { return rows_of(portion, plan, index); });
  std::vector<SiteJudgement> judgements;
  Recomputer recomputer(plan, true);
  recomputer.screens_products = true;
  Probes probes{sublayers, sublayer_errors(plan, recomputer, portion.nodes, sublayers),
                likely_faults(plan, recomputer, portion.nodes)};
  for (size_t index = 0; index < portion.nodes.end; ++index) {
    throw_if_interrupted();
    if (index >= portion.nodes.begin) {
      on_node();
      if (plan.is_listed(index))
        judgements.push_back(
            judge_node(plan, index, rows_of(portion, plan, index), recomputer, probes,
                       plan.graph[index].stream.empty() ? run : plan.timeline_of(index)));
    }
    if (computed[index].size() > 0 && plan.unknown_op_behind(index).empty()) {
      recomputer.hold(index, computed[index]);
      for (Responses* responses : {&probes.sublayers, &probes.faults})
        responses->carry(index, computed[index]);
    }
    for (const size_t done : released[index]) {
      recomputer.release(done);
      for (Responses* responses : {&probes.sublayers, &probes.faults}) responses->release(done);
    }
  }
  return judgements;
}

// A few threads are busier with a layer each than with a share of each op. Many would hold too many
// layers at once. None unless the trace has all that one layer takes from another.
std::vector<RowRange> layers_for_threads(const ReplayPlan& plan, RowRange nodes) {
  constexpr size_t most_threads = 8;
  constexpr size_t least_layers_each = 4;
  const size_t threads = plan.options.compute.threads;
  std::vector<RowRange> layers;
  int latest = no_layer;
  for (size_t index = nodes.begin; index < nodes.end; ++index) {
    const int layer = plan.graph[index].site.layer;
    for (const size_t input : plan.graph[index].inputs) {
      const int other = plan.graph[input].site.layer;
      if (plan.is_computed(input) && other != no_layer && other != layer && layer != no_layer)
        return {};
    }
    if (layer == no_layer) continue;
    if (layers.empty() || layer > latest)
      layers.push_back({layers.empty() ? nodes.begin : layers.back().end, 0});
    latest = std::max(latest, layer);
    layers.back().end = index + 1;
  }
  if (threads == 1 || threads > most_threads || layers.size() < least_layers_each * threads)
    return {};
  layers.resize(layers.size() - layers.size() % threads);
  return layers;
}

std::vector<SiteJudgement> replay_nodes(const ReplayPlan& plan, const Portion& portion,
                                        const Timeline& run) {
  const RowRange nodes{portion.nodes.begin, std::min(portion.nodes.end, plan.graph.size())};
  const std::vector<std::vector<size_t>> released = released_after(plan);
  const std::vector<size_t> sublayers =
      plan.options.measures_power ? sublayer_outputs(plan.graph) : std::vector<size_t>();
  Progress progress("replaying");
  std::atomic<size_t> begun = 0;
  const auto replay_part = [&](RowRange part) {
    return replay_in_order(plan, {part, portion.rows}, run, released, sublayers, [&] {
      progress.update(static_cast<double>(begun++) / static_cast<double>(nodes.size()));
    });
  };
  const std::vector<RowRange> layers = layers_for_threads(plan, nodes);
  std::vector<std::vector<SiteJudgement>> parts(layers.size());
  plan.options.compute.for_each({0, layers.size()},
                                [&](size_t i) { parts[i] = replay_part(layers[i]); });
  parts.push_back(replay_part({layers.empty() ? nodes.begin : layers.back().end, nodes.end}));
  std::vector<SiteJudgement> judgements;
  for (std::vector<SiteJudgement>& part : parts)
    std::ranges::move(part, std::back_inserter(judgements));
  return judgements;
}

// A repeated row has no neighbours to share a scale with, and would cost a scan a run of its own.
bool may_repeat_rows(const ReplayPlan& plan) {
  const Numerics& numerics = plan.options.numerics;
  return !numerics.cache.mixed && plan.trace->other_streams.empty() &&
         std::ranges::none_of(plan.graph, [&](const reference::Node& node) {
           return reference::kind_of(node.op) == reference::OpKind::Sequence ||
                  rounds_whole_steps(node, numerics);
         });
}

}  // namespace

std::vector<SiteJudgement> replay(const ReplayPlan& plan, const Portion& portion) {
  if (!portion.rows || !may_repeat_rows(plan))
    return replay_nodes(plan, portion, plan.trace->timeline);
  const auto trace = with_rows_repeated(*plan.trace, portion.rows->intersect(plan.options.rows));
  const AlignedTrace aligned(*trace, plan.trace.stored_order(), plan.trace.wanted_order());
  ReplayOptions options = plan.options;
  options.rows = RowSet({plan.trace->timeline.size(), trace->timeline.size()});
  return replay_nodes({aligned, plan.graph, options}, {portion.nodes}, plan.trace->timeline);
}

}  // namespace lockstep
