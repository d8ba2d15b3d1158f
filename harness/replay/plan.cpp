#include "harness/replay/plan.hpp"

#include <deque>

#include "engine/model/error.hpp"

namespace lockstep {

ReplayPlan::ReplayPlan(const AlignedTrace& aligned, reference::Graph of_model,
                       const ReplayOptions& how)
    : trace(aligned),
      timeline(aligned->timeline),
      options(how),
      graph(std::move(of_model)),
      computed_(graph.size()),
      starts_(graph.size()) {
  for (const reference::Node& node : graph) indices_.emplace(node.site, indices_.size());
  for (const auto& [site, stored] : trace->sites) {
    if (index_of(site) == graph.size()) {
      throw Error("trace '{}' holds '{}', which this model does not have", trace->name,
                  site.path());
    }
    trace.require_shape(site, shape_of(index_of(site)));
  }
  plan_spans();
}

size_t ReplayPlan::index_of(Site site) const {
  const auto found = indices_.find(site);
  return found != indices_.end() ? found->second : graph.size();
}

Matrix ReplayPlan::read(size_t index, RowRange rows) const {
  const reference::Node& node = graph[index];
  if (!is_constant(index)) return trace.read(node.site, shape_of(index), rows);
  std::deque<Matrix> inputs;
  reference::Call call{timeline, rows, {}};
  for (const size_t input : node.inputs)
    call.inputs.push_back(&inputs.emplace_back(read(input, rows)));
  return reference::evaluate(node.op, call);
}

RowSet ReplayPlan::rows_to_judge(size_t index) const {
  const Site site = graph[index].site;
  return options.filter.judges(site) ? trace->rows_of(site).intersect(options.rows) : RowSet();
}

RowSet ReplayPlan::trusted_rows(size_t index) const {
  if (is_constant(index)) return trace->all_rows();
  const Site site = graph[index].site;
  return options.filter.trusts(site) ? trace->rows_of(site) : RowSet();
}

void ReplayPlan::plan_spans() {
  for (size_t index = graph.size(); index-- > 0;) {
    const reference::Node& node = graph[index];
    const RowSet rows = computed_[index] ? trace->all_rows() : rows_to_judge(index);
    for (size_t i = 0; i < node.inputs.size() && !rows.empty(); ++i) {
      const RowSet read =
          reference::reads_history(node.op, i) ? RowSet({0, rows.runs().back().end}) : rows;
      if (!trusted_rows(node.inputs[i]).contains(read)) computed_[node.inputs[i]] = true;
    }
  }
  for (size_t index = 0; index < graph.size(); ++index) {
    for (const size_t input : graph[index].inputs) {
      if (is_constant(input)) continue;
      starts_[index] =
          std::max(starts_[index], computed_[input] ? starts_[input] : std::optional(input));
    }
  }
}

std::optional<Site> ReplayPlan::span_start(size_t index) const {
  bool is_span = false;
  std::optional<size_t> start;
  for (const size_t input : graph[index].inputs) {
    if (!computed_[input]) continue;
    is_span = true;
    start = std::max(start, starts_[input]);
  }
  if (!is_span) return std::nullopt;
  return start ? graph[*start].site : Site{sites::tokens};
}

}  // namespace lockstep
