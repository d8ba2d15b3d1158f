#include "harness/diagnosis/scene.hpp"

#include "harness/products/library.hpp"

namespace lockstep {
namespace {

bool is_among(const std::vector<SiteKind>& kinds, const reference::Node& node) {
  return node.role && std::ranges::count(kinds, *node.role) > 0;
}

}  // namespace

Scene::Scene(const ReplayPlan& plan, const Model* model, size_t index, RowRange rows,
             std::optional<RowRange> outputs)
    : plan_(plan),
      model_(model),
      index_(index),
      outputs_(outputs),
      rows_{{index, rows}},
      actual_(plan.read(index, rows)),
      compared_(outputs ? actual_.columns(*outputs) : actual_),
      plain_(plan, false),
      noisy_(plan, true) {
  // A diagnosis recomputes an op hundreds of times.
  plain_.compute.products = noisy_.compute.products =
      uses_library(plan.options.compute) ? &quick_openblas_products : &openblas_products;
  for (auto entry = rows_.rbegin(); entry != rows_.rend(); ++entry) {
    const auto [node, own] = *entry;
    if (node != index && !plan.is_computed(node)) continue;
    suspects_.insert(suspects_.begin(), node);
    const reference::Node& reader = plan.graph[node];
    for (size_t i = 0; i < reader.inputs.size(); ++i) {
      // A faulty mask may show a row the rest of its step.
      const RowRange read = reference::reads_history(reader.op, i)
                                ? RowRange{0, plan.timeline.step_of(own.end - 1).end}
                                : plan.rows_read(node, i, own);
      RowRange& held = rows_.try_emplace(reader.inputs[i], read).first->second;
      held = {std::min(held.begin, read.begin), std::max(held.end, read.end)};
    }
  }
  for (const auto& [node, held] : rows_) {
    if (node == index) continue;
    plain_.hold(node, held);
    noisy_.hold(node, held);
  }
  clean_ = replay_under({});
  leave_out_near_ties();
}

// A row whose choice of experts is not recorded, and could have gone another way, is no evidence.
void Scene::leave_out_near_ties() {
  for (const size_t node : suspects_) {
    if (reference::kind_of(plan_.graph[node].op) != reference::OpKind::Choice ||
        !plan_.follows_open_choice(node))
      continue;
    for (size_t row = actual_.rows.begin; row < actual_.rows.end; ++row) {
      if (noisy_.allowed_choices(node, row).size() > 1)
        std::ranges::fill(clean_.noise[row], not_judged);
    }
  }
}

Clue Scene::clue_in(const Recomputer& recomputer, size_t suspect) const {
  const auto read = [this, &recomputer](Site site, RowRange rows) {
    return recomputer.values_of(plan_.index_of(site), rows);
  };
  return {model_,
          plan_.graph,
          plan_.graph[suspect],
          plan_.timeline,
          plan_.options.numerics,
          actual_,
          suspect == index_ ? &clean_.values.exact : nullptr,
          read,
          !plan_.has_computed_input(suspect)};
}

std::set<size_t> Scene::reached_from(const std::vector<SiteKind>& at) const {
  std::set<size_t> reached;
  const auto is_reached = [&](size_t input) { return reached.contains(input); };
  for (const size_t node : suspects_) {
    if (is_among(at, plan_.graph[node]) ||
        std::ranges::any_of(plan_.graph[node].inputs, is_reached))
      reached.insert(node);
  }
  return reached;
}

size_t Scene::cost(const std::vector<SiteKind>& at) const {
  constexpr size_t products_per_decoding = 32;
  size_t total = 0;
  for (const size_t node : reached_from(at)) {
    const RowRange rows = rows_.at(node);
    const size_t cols = node == index_ ? compared_.cols : plan_.shape_of(node).cols();
    if (const reference::CodedWeight* weight = reference::output_weights(plan_.graph[node].op))
      total += cols * weight->cols * (1 + rows.size() / products_per_decoding);
    if (reference::reads_history(plan_.graph[node].op, 2) ||
        reference::kind_of(plan_.graph[node].op) == reference::OpKind::Experts)
      total += 2 * cols * rows.end * rows.size() / products_per_decoding;
  }
  return total;
}

Replayed Scene::recompute(Recomputer recomputer, const Hypothesis& hypothesis) const {
  const auto alteration = [&](size_t node) {
    return [&, node](Trial& trial) {
      if (node == index_) trial.outputs = outputs_;
      if (is_among(hypothesis.at, plan_.graph[node]))
        hypothesis.fault->suppose(trial, hypothesis.guess, clue_in(recomputer, node));
    };
  };
  for (const size_t node : reached_from(hypothesis.at)) {
    if (node != index_) recomputer.hold(node, rows_.at(node), alteration(node));
  }
  return recomputer.replay(index_, compared_, alteration(index_));
}

Matrix Scene::values_under(const Hypothesis& hypothesis) const {
  return recompute(plain_, hypothesis).values.exact;
}

Replayed Scene::replay_under(const Hypothesis& hypothesis) const {
  return recompute(noisy_, hypothesis);
}

}  // namespace lockstep
