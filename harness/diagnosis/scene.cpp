#include "harness/diagnosis/scene.hpp"

#include "harness/diagnosis/budget.hpp"
#include "harness/products/library.hpp"

namespace lockstep {
namespace {

Matrix part_of(const Matrix& whole, RowRange rows, std::optional<RowRange> outputs) {
  return outputs ? whole.slice(rows).columns(*outputs) : whole.slice(rows);
}

// Masked scores may be at the end of f32's range.
double total_size(std::span<const double> values) {
  double total = 0;
  for (const double value : values) total += std::abs(value) < 1e30 ? std::abs(value) : 0;
  return total;
}

bool reads_any_history(const reference::Node& node) {
  return !node.inputs.empty() && reference::reads_history(node.op, node.inputs.size() - 1);
}

}  // namespace

Scene::Scene(const ReplayPlan& plan, const Model* model, size_t index, RowRange rows,
             std::optional<RowRange> outputs)
    : plan_(plan),
      model_(model),
      index_(index),
      outputs_(outputs),
      causal_rows_(rows_needed(rows, false)),
      step_rows_(rows_needed(rows, true)),
      actual_(part_of(plan.read(index, rows), rows, outputs)),
      plain_(plan, false),
      noisy_(plan, true) {
  // A diagnosis recomputes an op hundreds of times.
  plain_.compute.products = noisy_.compute.products =
      uses_library(plan.options.compute) ? &quick_openblas_products : &openblas_products;
  for (const auto& [node, held] : step_rows_) {
    if (node == index || plan.is_computed(node)) suspects_.push_back(node);
    if (node == index) continue;
    plain_.hold(node, held);
    noisy_.hold(node, held);
  }
  clean_ = replay_under({});
  leave_out_near_ties();
  find_units();
}

Scene::Scene(const Scene& whole, RowRange rows, std::optional<RowRange> outputs)
    : plan_(whole.plan_),
      model_(whole.model_),
      index_(whole.index_),
      outputs_(outputs),
      causal_rows_(rows_needed(rows, false)),
      step_rows_(rows_needed(rows, true)),
      suspects_(whole.suspects_),
      actual_(part_of(whole.actual_, rows, outputs)),
      plain_(whole.plain_),
      noisy_(whole.noisy_),
      clean_{{part_of(whole.clean_.values.exact, rows, outputs), {}},
             part_of(whole.clean_.noise, rows, outputs)} {
  find_units();
}

Scene::RowsByNode Scene::rows_needed(RowRange rows, bool sees_whole_steps) const {
  RowsByNode needed{{index_, rows}};
  for (auto entry = needed.rbegin(); entry != needed.rend(); ++entry) {
    const auto [node, own] = *entry;
    if (node != index_ && !plan_.is_computed(node)) continue;
    const reference::Node& reader = plan_.graph[node];
    for (size_t i = 0; i < reader.inputs.size(); ++i) {
      RowRange read = plan_.rows_read(node, i, own);
      if (sees_whole_steps && reference::reads_history(reader.op, i))
        read.end = plan_.timeline.step_of(own.end - 1).end;
      RowRange& held = needed.try_emplace(reader.inputs[i], read).first->second;
      held = {std::min(held.begin, read.begin), std::max(held.end, read.end)};
    }
  }
  return needed;
}

const Scene::RowsByNode& Scene::rows_under(const Hypothesis& hypothesis) const {
  const auto may_look_ahead = [&](const auto& op) {
    return reads_any_history(plan_.graph[op.first]);
  };
  return std::ranges::any_of(hypothesis.ops, may_look_ahead) ? step_rows_ : causal_rows_;
}

void Scene::find_units() {
  const double roundoff = storage_roundoff(plan_.options.numerics);
  common_units_ = noise_for_clues_ = clean_.noise;
  for (size_t row = actual_.rows.begin; row < actual_.rows.end; ++row) {
    const auto exact = clean_.values.exact[row];
    const double growth =
        total_size(exact) > 0 ? std::max(1.0, total_size(actual_[row]) / total_size(exact)) : 1;
    for (size_t i = 0; i < exact.size(); ++i) {
      double& unit = common_units_[row][i];
      if (!std::isfinite(unit + exact[i])) unit = not_judged;
      if (unit != not_judged && std::isfinite(actual_[row][i]))
        unit = growth * unit + roundoff * std::abs(actual_[row][i]);
    }
  }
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

Matrix Scene::only_in(const Cells& cells, Matrix values) const {
  for (size_t row = values.rows.begin; row < values.rows.end; ++row) {
    for (size_t i = 0; i < values.cols; ++i) {
      if (!cells.has_row(row) || !cells.has_column(first_column() + i)) values[row][i] = not_judged;
    }
  }
  return values;
}

void Scene::let_clues_use(const Cells& cells) { noise_for_clues_ = only_in(cells, clean_.noise); }

bool Scene::is_at_hand(size_t node) const {
  const auto is_within = [&](const auto& self, size_t one, size_t steps) -> bool {
    if (step_rows_.contains(one) || plan_.trusted_rows(one).contains({0, actual_.rows.end}))
      return true;
    const reference::Node& own = plan_.graph[one];
    return steps > 0 && !reads_any_history(own) && plan_.unknown_op_behind(one).empty() &&
           std::ranges::all_of(own.inputs,
                               [&](size_t input) { return self(self, input, steps - 1); });
  };
  constexpr size_t most_steps = 3;
  return is_within(is_within, node, most_steps);
}

Matrix Scene::values_of(size_t node, RowRange rows) const {
  const std::tuple key(node, rows.begin, rows.end);
  const std::lock_guard lock(remembering_);
  if (!remembered_.contains(key)) remembered_[key] = plain_.values_of(node, rows);
  return remembered_[key];
}

Clue Scene::clue_in(const Recomputer& recomputer, size_t suspect) const {
  const auto read = [this, &recomputer](Site site, RowRange rows) {
    const size_t node = plan_.index_of(site);
    return plan_.is_computed(node) && recomputer.holds(node, rows)
               ? recomputer.values_of(node, rows)
               : values_of(node, rows);
  };
  const auto compute = [this, suspect](RowRange rows) {
    Recomputer own = plain_;
    const std::vector<size_t>& inputs = plan_.graph[suspect].inputs;
    for (size_t i = 0; i < inputs.size(); ++i)
      own.hold_as(inputs[i], values_of(inputs[i], plan_.rows_read(suspect, i, rows)));
    return own.compute_unseen(suspect, rows).exact;
  };
  return {model_,
          plan_.graph,
          plan_.graph[suspect],
          plan_.timeline,
          plan_.options.numerics,
          actual_,
          suspect == index_ ? &clean_.values.exact : nullptr,
          noise_for_clues_,
          read,
          compute,
          !plan_.has_computed_input(suspect)};
}

std::set<size_t> Scene::reached_by(const Hypothesis& hypothesis) const {
  std::set<size_t> reached;
  const auto is_reached = [&](size_t input) { return reached.contains(input); };
  for (const size_t node : suspects_) {
    if (hypothesis.ops.contains(node) || std::ranges::any_of(plan_.graph[node].inputs, is_reached))
      reached.insert(node);
  }
  return reached;
}

double Scene::work_under(const Hypothesis* hypothesis, bool with_noise) const {
  const RowsByNode& rows = hypothesis != nullptr ? rows_under(*hypothesis) : step_rows_;
  double total = 0;
  for (const size_t node : hypothesis != nullptr ? reached_by(*hypothesis)
                                                 : std::set(suspects_.begin(), suspects_.end())) {
    const RowRange own = rows.at(node);
    double work =
        work_of(plan_, node, own, node == index_ ? actual_.cols : plan_.shape_of(node).cols());
    if (hypothesis != nullptr && hypothesis->change.runs_once_a_step &&
        hypothesis->ops.contains(node))
      work *= 1 + plan_.timeline[own.end - 1].step - plan_.timeline[own.begin].step;
    total += work * (with_noise ? noisy_work_factor(plan_, node) : 1);
  }
  return total;
}

Replayed Scene::recompute(const Recomputer& before, const Hypothesis& hypothesis) const {
  Recomputer recomputer = before;
  const auto alteration = [&](size_t node) {
    return [&, node](Trial& trial) {
      if (node == index_) trial.outputs = outputs_;
      if (const auto op = hypothesis.ops.find(node); op != hypothesis.ops.end())
        op->second(trial, hypothesis.change.guess, clue_in(recomputer, node));
    };
  };
  for (const size_t node : reached_by(hypothesis)) {
    if (node == index_) continue;
    recomputer.hold(node, rows_under(hypothesis).at(node), alteration(node));
    if (hypothesis.ops.contains(node) && !hypothesis.only_in_rows.empty())
      recomputer.restore_other_rows(node, hypothesis.only_in_rows, before);
  }
  return recomputer.replay(index_, actual_, alteration(index_));
}

Matrix Scene::values_under(const Hypothesis& hypothesis) const {
  return recompute(plain_, hypothesis).values.exact;
}

Replayed Scene::replay_under(const Hypothesis& hypothesis) const {
  return recompute(noisy_, hypothesis);
}

}  // namespace lockstep
