#include "harness/replay/plan.hpp"

#include <deque>

#include "base/error.hpp"
#include "harness/numerics/quantising.hpp"

namespace lockstep {

ReplayPlan::ReplayPlan(const AlignedTrace& aligned, reference::Graph of_model,
                       const ReplayOptions& how)
    : trace(aligned),
      timeline(aligned->timeline),
      options(how),
      graph(std::move(of_model)),
      embedded_(trace->embedded_rows()),
      unrecorded_(trace->unrecorded_rows()),
      computed_(graph.size()),
      mixing_layers_(graph.size()),
      skips_a_site_(graph.size()),
      follows_open_choice_(graph.size()),
      unknown_ops_(graph.size()),
      starts_(graph.size()) {
  for (const reference::Node& node : graph) indices_.emplace(node.site, indices_.size());
  for (const auto& [site, stored] : trace->sites) {
    if (index_of(site) == graph.size()) {
      const bool is_of_a_module = !site.name.is_built_in();
      const bool is_of_every_model = site.name == sites::layer_out || site.layer == no_layer;
      if (options.passes_over_other_sites && (is_of_a_module || !is_of_every_model)) continue;
      throw Error("trace '{}' holds '{}', which this model does not have{}", trace->name,
                  site.path(), is_of_a_module ? "; --spec transformers gives it its modules" : "");
    }
    if (!stored.rows.intersect(unrecorded_).empty())
      throw Error("trace '{}' holds '{}' in its 'unrecorded_steps'", trace->name, site.path());
    const size_t index = index_of(site);
    const bool is_a_choice = reference::kind_of(graph[index].op) == reference::OpKind::Choice;
    const size_t choice = is_a_choice ? index : graph[index].order_of.value_or(graph.size());
    if (choice < graph.size() && stored.shape.cols() != shape_of(index).cols()) {
      miscounts_[choice] = stored.shape.cols() * shape_of(choice).cols() / shape_of(index).cols();
    } else if (reference::kind_of(graph[index].op) == reference::OpKind::Sequence &&
               !site.name.is_built_in() && stored.shape.cols() != shape_of(index).cols()) {
      of_other_width_.insert(index);
    } else {
      trace.require_shape(site, shape_of(index));
    }
  }
  const Site embed{sites::embed};
  if (!embedded_.empty() &&
      !(options.filter.trusts(embed) && trace->rows_of(embed).contains(embedded_)))
    throw Error("trace '{}' was fed embeddings, so all of embed must be recorded and chosen",
                trace->name);
  plan_spans();
  find_open_choices();
  if (!unrecorded_.empty()) recompute_past();
}

size_t ReplayPlan::index_of(Site site) const {
  const auto found = indices_.find(site);
  return found != indices_.end() ? found->second : graph.size();
}

bool ReplayPlan::passes_over(Site site) const {
  return index_of(site) == graph.size() || of_other_width_.contains(index_of(site));
}

Matrix ReplayPlan::read(size_t index, RowRange rows) const {
  const reference::Node& node = graph[index];
  if (is_constant(index)) {
    std::deque<Matrix> inputs;
    reference::Call call{timeline, rows, {}};
    for (const size_t input : node.inputs)
      call.inputs.push_back(&inputs.emplace_back(read(input, rows)));
    return reference::evaluate(node.op, call);
  }
  const RowSet recorded = RowSet(rows).without(unrecorded_);
  if (recorded.size() == rows.size()) return trace.read(node.site, shape_of(index), rows);
  Matrix values(rows, shape_of(index).cols());
  for (const RowRange run : recorded.runs())
    std::ranges::copy(read(index, run).values, values[run.begin].begin());
  past_.fill(index, values);
  return values;
}

SpanValues ReplayPlan::read_span(size_t index, RowRange rows, bool with_noise) const {
  return with_noise ? past_.with_noisy_runs(index, read(index, rows))
                    : SpanValues{read(index, rows), {}};
}

RowRange ReplayPlan::rows_read(size_t index, size_t input, RowRange rows) const {
  const reference::Node& node = graph[index];
  if (reference::reads_history(node.op, input)) rows.begin = 0;
  if (rows.size() == 0 || !rounds_whole_steps(node, options.numerics)) return rows;
  const RowRange steps = timeline.steps_of(rows);
  const size_t source = node.inputs[input];
  return computed_[source] || trusted_rows(source).contains(steps) ? steps : rows;
}

std::optional<size_t> ReplayPlan::miscount(size_t choice) const {
  const auto found = miscounts_.find(choice);
  return found == miscounts_.end() ? std::nullopt : std::optional(found->second);
}

// Values in the order of a choice mean nothing without that choice.
RowSet ReplayPlan::usable_rows(size_t index) const {
  const reference::Node& node = graph[index];
  const RowSet rows = trace->rows_of(node.site);
  if (miscount(node.order_of.value_or(index)) || of_other_width_.contains(index)) return {};
  if (!node.order_of) return rows;
  const Site choice = graph[*node.order_of].site;
  return options.filter.trusts(choice) ? rows.intersect(trace->rows_of(choice)) : RowSet();
}

RowSet ReplayPlan::rows_to_judge(size_t index) const {
  const Site site = graph[index].site;
  if (!options.filter.judges(site)) return {};
  const RowSet rows = usable_rows(index).intersect(options.rows);
  return site.name == sites::embed ? rows.without(embedded_) : rows;
}

RowSet ReplayPlan::trusted_rows(size_t index) const {
  if (is_constant(index)) return trace->all_rows();
  const Site site = graph[index].site;
  const RowSet rows = options.filter.trusts(site) ? usable_rows(index) : RowSet();
  return rows.empty() || computed_[index] ? rows : rows.with(unrecorded_);
}

std::vector<RowRange> ReplayPlan::rows_to_compute(
    const std::function<RowSet(size_t)>& wanted) const {
  const auto widen = [](RowRange& range, RowRange more) {
    range = range.size() == 0
                ? more
                : RowRange{std::min(range.begin, more.begin), std::max(range.end, more.end)};
  };
  std::vector<RowRange> needed(graph.size());
  for (size_t index = graph.size(); index-- > 0;) {
    RowRange own = needed[index];
    if (const RowSet rows = wanted(index); !rows.empty()) widen(own, rows.hull());
    const std::vector<size_t>& inputs = graph[index].inputs;
    for (size_t i = 0; i < inputs.size() && own.size() > 0; ++i) {
      if (computed_[inputs[i]]) widen(needed[inputs[i]], rows_read(index, i, own));
    }
  }
  return needed;
}

bool ReplayPlan::is_listed(size_t index) const {
  const Site site = graph[index].site;
  const bool is_given = site.name == sites::embed && !embedded_.empty();
  if (miscount(index)) return options.filter.judges(site);
  return options.filter.judges(site) &&
         (site.name.is_built_in() && !is_given ? !is_constant(index)
                                               : !rows_to_judge(index).empty());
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
    unknown_ops_[index] = reference::unknown_op(graph[index].op);
    for (const size_t input : graph[index].inputs) {
      if (is_constant(input)) continue;
      if (computed_[input])
        mixing_layers_[index].insert(mixing_layers_[input].begin(), mixing_layers_[input].end());
      if (computed_[input] && (graph[input].is_site || skips_a_site_[input]))
        skips_a_site_[index] = true;
      if (computed_[input] && !unknown_ops_[input].empty())
        unknown_ops_[index] = unknown_ops_[input];
      starts_[index] =
          std::max(starts_[index], computed_[input] ? starts_[input] : std::optional(input));
    }
    const reference::OpKind kind = reference::kind_of(graph[index].op);
    if ((kind == reference::OpKind::Attention || kind == reference::OpKind::Sequence) &&
        !crosses_layers(index))
      mixing_layers_[index].insert(graph[index].site.layer);
  }
}

// A choice that reaches later rows before it reaches a recorded site has too many combinations to
// try. It counts as noise instead.
void ReplayPlan::find_open_choices() {
  std::vector<bool> reaches_later_rows(graph.size());
  for (size_t index = graph.size(); index-- > 0;) {
    const reference::Node& node = graph[index];
    if (!computed_[index] && rows_to_judge(index).empty()) continue;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (computed_[node.inputs[i]] &&
          (reference::reads_history(node.op, i) || reaches_later_rows[index]))
        reaches_later_rows[node.inputs[i]] = true;
    }
  }
  for (size_t index = 0; index < graph.size(); ++index) {
    const reference::Node& node = graph[index];
    const auto follows = [&](size_t input) { return follows_open_choice(input); };
    follows_open_choice_[index] = computed_[index] && !reaches_later_rows[index] &&
                                  (reference::kind_of(node.op) == reference::OpKind::Choice ||
                                   std::ranges::any_of(node.inputs, follows));
  }
}

// Of the recorded sites, those whose earlier rows are read, directly or through computed ones.
void ReplayPlan::recompute_past() {
  std::vector<bool> wanted(graph.size());
  for (size_t index = graph.size(); index-- > 0;) {
    const reference::Node& node = graph[index];
    const bool passes_on = wanted[index] && computed_[index];
    const bool runs = computed_[index] || !rows_to_judge(index).empty();
    for (size_t i = 0; i < node.inputs.size() && runs; ++i) {
      if (passes_on || reference::reads_history(node.op, i)) wanted[node.inputs[i]] = true;
    }
    wanted[index] = wanted[index] && !computed_[index] && !is_constant(index);
  }
  past_ = Past(trace, graph, wanted, options.numerics, options.compute);
}

bool ReplayPlan::has_computed_input(size_t index) const {
  return std::ranges::any_of(graph[index].inputs, [&](size_t input) { return is_computed(input); });
}

std::optional<Site> ReplayPlan::span_start(size_t index) const {
  if (!skips_a_site_[index]) return std::nullopt;
  std::optional<size_t> start;
  for (const size_t input : graph[index].inputs) {
    if (computed_[input]) start = std::max(start, starts_[input]);
  }
  return start ? graph[*start].site : Site{sites::tokens};
}

}  // namespace lockstep
