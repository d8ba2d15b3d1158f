#include "harness/replay/plan.hpp"

#include "base/error.hpp"
#include "harness/numerics/quantising.hpp"

namespace lockstep {

ReplayPlan::ReplayPlan(const AlignedTrace& aligned, reference::Graph of_model,
                       const ReplayOptions& how)
    : trace(aligned),
      options(how),
      graph(std::move(of_model)),
      noisy_runs(reference::reads_tokens(graph) ? noisy_runs_for(trace->timeline)
                                                : usual_noisy_runs),
      embedded_(trace->embedded_rows()),
      unrecorded_(trace->unrecorded_rows()),
      computed_(graph.size()),
      mixing_layers_(graph.size()),
      skips_a_site_(graph.size()),
      follows_open_choice_(graph.size()),
      unknown_ops_(graph.size()),
      starts_(graph.size()) {
  for (const reference::Node& node : graph) indices_.emplace(node.site, indices_.size());
  for (const auto& [site, stored] : trace->sites) require_fit(site, stored);
  const Site embed{sites::embed};
  if (!embedded_.empty() &&
      !(options.filter.trusts(embed) && trace->rows_of(embed).contains(embedded_)))
    throw Error("trace '{}' was fed embeddings, so all of embed must be recorded and chosen",
                trace->name);
  plan_spans();
  find_open_choices();
  if (!unrecorded_.empty()) recompute_past();
}

void ReplayPlan::require_fit(Site site, const StoredSite& stored) {
  if (index_of(site) == graph.size()) {
    const bool is_of_a_module = !site.name.is_built_in();
    const bool is_of_every_model = site.name == sites::layer_out || site.layer == no_layer;
    // A recorder takes whatever a model's modules give, some of which a graph cannot have as a
    // site.
    if (!graph.origin.maker.empty() && (is_of_a_module || !is_of_every_model)) return;
    throw Error("trace '{}' holds '{}', which this model does not have{}", trace->name, site.path(),
                is_of_a_module ? "; --spec transformers gives it its modules" : "");
  }
  if (stored.stream.empty() && !stored.rows.intersect(unrecorded_).empty())
    throw Error("trace '{}' holds '{}' in its 'unrecorded_steps'", trace->name, site.path());
  const size_t index = index_of(site);
  if (stored.stream != graph[index].stream)
    throw Error("trace '{}' has '{}' in another stream than the model", trace->name, site.path());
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

size_t ReplayPlan::index_of(Site site) const {
  const auto found = indices_.find(site);
  return found != indices_.end() ? found->second : graph.size();
}

bool ReplayPlan::passes_over(Site site) const {
  return index_of(site) == graph.size() || of_other_width_.contains(index_of(site));
}

Matrix ReplayPlan::read(size_t index, RowRange rows) const {
  const reference::Node& node = graph[index];
  const RowSet recorded = RowSet(rows).without(unrecorded_);
  if (recorded.size() == rows.size() || !node.stream.empty())
    return trace.read(node.site, shape_of(index), rows);
  Matrix values(rows, shape_of(index).cols());
  for (const RowRange run : recorded.runs())
    std::ranges::copy(read(index, run).values, values[run.begin].begin());
  past_.fill(index, values);
  return values;
}

Ensemble ReplayPlan::read_span(size_t index, RowRange rows, bool with_noise) const {
  return with_noise ? past_.with_noisy_runs(index, read(index, rows))
                    : Ensemble{read(index, rows), {}};
}

RowRange ReplayPlan::rows_read(size_t index, size_t input, RowRange rows) const {
  const reference::Node& node = graph[index];
  const size_t source = node.inputs[input];
  const reference::Reads reads = reference::reads_of(node.op, input);
  if (reads == reference::Reads::WholeSequence) return {0, timeline_of(source).size()};
  if (reads == reference::Reads::EarlierRowsToo) rows.begin = 0;
  if (rows.size() == 0 || !rounds_whole_steps(node, options.numerics)) return rows;
  const RowRange steps = timeline_of(index).steps_of(rows);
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
  if (!options.filter.judges(site) || reference::is_input(graph[index].op)) return {};
  if (!graph[index].stream.empty()) return usable_rows(index);
  const RowSet rows = usable_rows(index).intersect(options.rows);
  return site.name == sites::embed ? rows.without(embedded_) : rows;
}

RowSet ReplayPlan::trusted_rows(size_t index) const {
  const Site site = graph[index].site;
  if (reference::is_input(graph[index].op)) return trace->rows_of(site);
  const RowSet rows = options.filter.trusts(site) ? usable_rows(index) : RowSet();
  return rows.empty() || computed_[index] || !graph[index].stream.empty() ? rows
                                                                          : rows.with(unrecorded_);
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
         ((site.name.is_built_in() && !is_given) || !rows_to_judge(index).empty());
}

void ReplayPlan::plan_spans() {
  for (size_t index = graph.size(); index-- > 0;) {
    const reference::Node& node = graph[index];
    if (computed_[index] && reference::is_input(node.op))
      throw Error("trace '{}' lacks all or part of the input '{}'", trace->name, node.site.path());
    const RowSet rows = computed_[index] ? trace->all_rows(node.stream) : rows_to_judge(index);
    for (size_t i = 0; i < node.inputs.size() && !rows.empty(); ++i) {
      const size_t input = node.inputs[i];
      RowSet read = rows;
      switch (reference::reads_of(node.op, i)) {
        case reference::Reads::WholeSequence: read = trace->all_rows(graph[input].stream); break;
        case reference::Reads::EarlierRowsToo: read = RowSet({0, rows.hull().end}); [[fallthrough]];
        case reference::Reads::OwnRow:
          if (graph[input].stream != node.stream)
            throw Error("'{}' cannot read another stream row by row", node.site.path());
      }
      if (!trusted_rows(input).contains(read)) computed_[input] = true;
    }
  }
  for (size_t index = 0; index < graph.size(); ++index) {
    unknown_ops_[index] = reference::unknown_op(graph[index].op);
    for (const size_t input : graph[index].inputs) {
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
      mixing_layers_[index].emplace(graph[index].stream, graph[index].site.layer);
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
          (reference::reads_other_rows(node.op, i) || reaches_later_rows[index]))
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
      if (passes_on || reference::reads_other_rows(node.op, i)) wanted[node.inputs[i]] = true;
    }
    wanted[index] = wanted[index] && !computed_[index] && node.stream.empty();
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
