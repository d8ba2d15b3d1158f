#include "harness/replay/recomputer.hpp"

namespace lockstep {

Recomputer::Recomputer(const ReplayPlan& plan, bool with_noise)
    : compute(plan.options.compute),
      noisy_runs(plan.noisy_runs),
      plan_(plan),
      with_noise_(with_noise) {}

reference::Compute Recomputer::compute_for(size_t index, bool is_in_a_span) const {
  const Precision type = plan_.options.numerics.precision;
  const bool is_coarse = (type == Precision::F16 || type == Precision::Bf16) &&
                         plan_.graph[index].type.dtype != reference::Dtype::F32;
  // Without noise it is for a fit, whose small steps need f64.
  if (!is_in_a_span || !is_coarse || !with_noise_) return compute;
  return {compute.threads, in_f32(compute.products)};
}

template <typename Use>
auto Recomputer::with_op(size_t index, RowRange rows, const Alteration& alteration,
                         const Use& use) const {
  const reference::Node& node = plan_.graph[index];
  OpReplay op = OpReplay::of_node(plan_.graph, index, plan_.timeline_of(index),
                                  plan_.options.numerics, plan_.trace.stored_order(), compute);
  op.compute = compute_for(index, plan_.is_computed(index) || plan_.has_computed_input(index));
  op.alteration = alteration;
  op.with_noise = with_noise_;
  op.noisy_runs = noisy_runs;
  op.inputs_are_recorded = !plan_.has_computed_input(index);
  op.may_screen = screens_products && (reference::kind_of(node.op) == reference::OpKind::Product ||
                                       reference::formula_of(node.op) != nullptr);
  op.choice_is_noise = !plan_.follows_open_choice(index);
  std::vector<Held> inputs;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const size_t input = node.inputs[i];
    const RowRange read = plan_.rows_read(index, i, rows);
    inputs.push_back(held_.contains(input)
                         ? held_.at(input)
                         : std::make_shared<Ensemble>(plan_.read_span(input, read, with_noise_)));
    op.inputs.push_back(inputs.back().get());
    if (plan_.graph[input].stream != node.stream) op.other_stream = &plan_.timeline_of(input);
  }
  return use(op);
}

Ensemble Recomputer::compute_unseen(size_t index, RowRange rows,
                                    const Alteration& alteration) const {
  return with_op(index, rows, alteration,
                 [&](const OpReplay& op) { return op.unseen(rows, index); });
}

void Recomputer::hold(size_t index, RowRange rows, const Alteration& alteration) {
  Ensemble values = plan_.is_computed(index) ? compute_unseen(index, rows, alteration)
                                             : Ensemble{{rows, plan_.shape_of(index).cols()}, {}};
  for (const RowRange part :
       plan_.trusted_rows(index).intersect(RowSet(rows)).parts(values.exact.cols)) {
    const Matrix recorded = plan_.read(index, part);
    std::ranges::copy(recorded.values, values.exact[part.begin].begin());
    for (Matrix& run : values.noisy) std::ranges::copy(recorded.values, run[part.begin].begin());
  }
  held_[index] = std::make_shared<Ensemble>(std::move(values));
}

void Recomputer::hold_as(size_t index, Matrix values) {
  held_[index] = std::make_shared<Ensemble>(Ensemble{std::move(values), {}});
}

void Recomputer::restore_other_rows(size_t index, const std::vector<bool>& marked,
                                    const Recomputer& other) {
  Ensemble values = *held_.at(index);
  const Ensemble& theirs = *other.held_.at(index);
  for (size_t row = values.exact.rows.begin; row < values.exact.rows.end; ++row) {
    if (marked[row]) continue;
    std::ranges::copy(theirs.exact[row], values.exact[row].begin());
    for (size_t run = 0; run < values.noisy.size(); ++run)
      std::ranges::copy(theirs.run(run)[row], values.noisy[run][row].begin());
  }
  held_[index] = std::make_shared<Ensemble>(std::move(values));
}

bool Recomputer::holds(size_t index, RowRange rows) const {
  return held_.contains(index) && RowSet(held_.at(index)->exact.rows).contains(rows);
}

Matrix Recomputer::values_of(size_t index, RowRange rows, std::optional<size_t> run) const {
  if (plan_.trusted_rows(index).contains(rows)) return plan_.read(index, rows);
  if (holds(index, rows))
    return (run ? held_.at(index)->run(*run) : held_.at(index)->exact).slice(rows);
  const reference::Node& node = plan_.graph[index];
  Recomputer plain(plan_, false);
  plain.compute = compute;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const RowRange read = plan_.rows_read(index, i, rows);
    plain.hold_as(node.inputs[i], values_of(node.inputs[i], read));
  }
  return plain.compute_unseen(index, rows).exact;
}

std::vector<std::vector<double>> Recomputer::allowed_choices(size_t index, size_t row) const {
  return with_op(index, {row, row + 1}, {}, [&](const OpReplay& op) {
    return op.ranking(row).allowed_choices(plan_.shape_of(index).cols());
  });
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
