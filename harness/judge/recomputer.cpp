#include "harness/judge/recomputer.hpp"

#include "engine/model/error.hpp"

namespace lockstep {

ReplayPlan::ReplayPlan(const AlignedTrace& aligned, const Model& of_model, const ReplayOptions& how)
    : trace(aligned),
      timeline(aligned->timeline),
      model(of_model),
      options(how),
      graph(reference::build_graph(of_model)),
      computed_(graph.size()),
      starts_(graph.size()) {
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
  const auto found = std::ranges::lower_bound(graph, site, std::less(), &reference::Node::site);
  return found != graph.end() && found->site == site ? static_cast<size_t>(found - graph.begin())
                                                     : graph.size();
}

RowSet ReplayPlan::rows_to_judge(size_t index) const {
  const Site site = graph[index].site;
  return options.filter.judges(site) ? trace->rows_of(site).intersect(options.rows) : RowSet();
}

RowSet ReplayPlan::trusted_rows(size_t index) const {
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
    for (const size_t input : graph[index].inputs)
      starts_[index] =
          std::max(starts_[index], computed_[input] ? starts_[input] : graph[input].site);
  }
}

std::optional<Site> ReplayPlan::span_start(size_t index) const {
  std::optional<Site> start;
  for (const size_t input : graph[index].inputs) {
    if (computed_[input]) start = std::max(start, std::optional(starts_[input]));
  }
  return start;
}

Recomputer::Recomputer(const ReplayPlan& plan, bool with_noise)
    : compute(plan.options.compute), plan_(plan), with_noise_(with_noise) {}

template <typename Use>
auto Recomputer::with_op(size_t index, RowRange rows, const Alteration& alteration,
                         const Use& use) const {
  const reference::Node& node = plan_.graph[index];
  const HeadLayout keys{plan_.model.config().head_dim, plan_.trace.stored_order(),
                        plan_.trace.wanted_order()};
  OpReplay op{node, plan_.timeline, {},         plan_.options.numerics,
              keys, compute,        alteration, with_noise_};
  op.inputs_are_recorded = !plan_.span_start(index);
  std::vector<Held> inputs;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const size_t input = node.inputs[i];
    const RowRange read = reference::reads_history(node.op, i) ? RowRange{0, rows.end} : rows;
    inputs.push_back(held_.contains(input)
                         ? held_.at(input)
                         : std::make_shared<SpanValues>(SpanValues{plan_.read(input, read), {}}));
    op.inputs.push_back(inputs.back().get());
  }
  return use(op);
}

SpanValues Recomputer::compute_unseen(size_t index, RowRange rows,
                                      const Alteration& alteration) const {
  return with_op(index, rows, alteration,
                 [&](const OpReplay& op) { return op.unseen(rows, index); });
}

void Recomputer::hold(size_t index, RowRange rows, const Alteration& alteration) {
  SpanValues values = plan_.is_computed(index)
                          ? compute_unseen(index, rows, alteration)
                          : SpanValues{{rows, plan_.shape_of(index).cols()}, {}};
  for (const RowRange part :
       plan_.trusted_rows(index).intersect(RowSet(rows)).parts(values.exact.cols)) {
    const Matrix recorded = plan_.read(index, part);
    std::ranges::copy(recorded.values, values.exact[part.begin].begin());
    for (Matrix& run : values.noisy) std::ranges::copy(recorded.values, run[part.begin].begin());
  }
  held_[index] = std::make_shared<SpanValues>(std::move(values));
}

Replayed Recomputer::replay(size_t index, const Matrix& actual,
                            const Alteration& alteration) const {
  // A diagnosis may ask for only some of a product's outputs, which need not be whole heads.
  const RowShape shape = plan_.shape_of(index);
  const size_t width = actual.cols == shape.cols() ? shape.width : actual.cols;
  return with_op(index, actual.rows, alteration,
                 [&](const OpReplay& op) { return op.nearest(actual, width); });
}

}  // namespace lockstep
