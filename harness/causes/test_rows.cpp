#include "harness/causes/test_rows.hpp"

#include "harness/causes/budget.hpp"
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
  return !node.inputs.empty() && reference::reads_other_rows(node.op, node.inputs.size() - 1);
}

}  // namespace

TestRows::TestRows(const ReplayPlan& plan, const reference::Lifted& lifted, size_t index,
                   RowRange rows)
    : plan_(plan),
      lifted_(lifted),
      index_(index),
      causal_rows_(rows_needed(rows, false)),
      step_rows_(rows_needed(rows, true)),
      actual_(plan.read(index, rows)),
      plain_(plan, false),
      noisy_(plan, true) {
  // A search recomputes an op hundreds of times.
  plain_.compute.products = noisy_.compute.products =
      uses_library(plan.options.compute) ? &quick_openblas_products : &openblas_products;
  for (const auto& [node, held] : step_rows_) {
    if (node == index || plan.is_computed(node)) suspects_.push_back(node);
    if (node == index) continue;
    plain_.hold(node, held);
    noisy_.hold(node, held);
  }
  faultless_ = replay_under({});
  leave_out_near_ties();
  find_units();
}

TestRows::TestRows(const TestRows& whole, RowRange rows, std::optional<RowRange> outputs)
    : plan_(whole.plan_),
      lifted_(whole.lifted_),
      index_(whole.index_),
      outputs_(outputs),
      causal_rows_(rows_needed(rows, false)),
      step_rows_(rows_needed(rows, true)),
      suspects_(whole.suspects_),
      actual_(part_of(whole.actual_, rows, outputs)),
      plain_(whole.plain_),
      noisy_(whole.noisy_),
      faultless_{{part_of(whole.faultless_.values.exact, rows, outputs), {}},
                 part_of(whole.faultless_.noise, rows, outputs)} {
  find_units();
}

TestRows::RowsByNode TestRows::rows_needed(RowRange rows, bool sees_whole_steps) const {
  RowsByNode needed{{index_, rows}};
  for (auto entry = needed.rbegin(); entry != needed.rend(); ++entry) {
    const auto [node, own] = *entry;
    if (node != index_ && !plan_.is_computed(node)) continue;
    const reference::Node& reader = plan_.graph[node];
    for (size_t i = 0; i < reader.inputs.size(); ++i) {
      RowRange read = plan_.rows_read(node, i, own);
      if (sees_whole_steps && reference::reads_of(reader.op, i) == reference::Reads::EarlierRowsToo)
        read.end = plan_.timeline_of(node).step_of(own.end - 1).end;
      RowRange& held = needed.try_emplace(reader.inputs[i], read).first->second;
      held = {std::min(held.begin, read.begin), std::max(held.end, read.end)};
    }
  }
  return needed;
}

const TestRows::RowsByNode& TestRows::rows_under(const Hypothesis& hypothesis) const {
  const auto may_look_ahead = [&](const auto& op) {
    return reads_any_history(plan_.graph[op.first]);
  };
  return std::ranges::any_of(hypothesis.ops, may_look_ahead) ? step_rows_ : causal_rows_;
}

void TestRows::find_units() {
  const double roundoff = storage_roundoff(plan_.graph[index_], plan_.options.numerics);
  common_units_ = noise_for_generators_ = faultless_.noise;
  for (size_t row = actual_.rows.begin; row < actual_.rows.end; ++row) {
    const auto exact = faultless_.values.exact[row];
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
void TestRows::leave_out_near_ties() {
  for (const size_t node : suspects_) {
    if (reference::kind_of(plan_.graph[node].op) != reference::OpKind::Choice ||
        !plan_.follows_open_choice(node))
      continue;
    for (size_t row = actual_.rows.begin; row < actual_.rows.end; ++row) {
      if (noisy_.allowed_choices(node, row).size() > 1)
        std::ranges::fill(faultless_.noise[row], not_judged);
    }
  }
}

Matrix TestRows::only_in(const Cells& cells, Matrix values) const {
  for (size_t row = values.rows.begin; row < values.rows.end; ++row) {
    for (size_t i = 0; i < values.cols; ++i) {
      if (!cells.has_row(row) || !cells.has_column(first_column() + i)) values[row][i] = not_judged;
    }
  }
  return values;
}

void TestRows::show_generators_only(const Cells& cells) {
  noise_for_generators_ = only_in(cells, faultless_.noise);
}

bool TestRows::is_at_hand(size_t node) const {
  const auto is_within = [&](const auto& self, size_t one, size_t steps) -> bool {
    const reference::Node& own = plan_.graph[one];
    const size_t end =
        own.stream == plan_.graph[index_].stream ? actual_.rows.end : plan_.timeline_of(one).size();
    if (step_rows_.contains(one) || plan_.trusted_rows(one).contains({0, end})) return true;
    return steps > 0 && !reference::is_input(own.op) && !reads_any_history(own) &&
           plan_.unknown_op_behind(one).empty() &&
           std::ranges::all_of(own.inputs,
                               [&](size_t input) { return self(self, input, steps - 1); });
  };
  constexpr size_t most_steps = 3;
  return is_within(is_within, node, most_steps);
}

Matrix TestRows::values_of(size_t node, RowRange rows) const {
  const std::tuple key(node, rows.begin, rows.end);
  const std::lock_guard lock(remembering_);
  if (!remembered_.contains(key)) remembered_[key] = plain_.values_of(node, rows);
  return remembered_[key];
}

Suspect TestRows::suspect(size_t node, size_t first_wrong_row, size_t worst_row) const {
  const auto compute = [this, node](RowRange rows) {
    Recomputer own = plain_;
    const std::vector<size_t>& inputs = plan_.graph[node].inputs;
    for (size_t i = 0; i < inputs.size(); ++i)
      own.hold_as(inputs[i], values_of(inputs[i], plan_.rows_read(node, i, rows)));
    return own.compute_unseen(node, rows).exact;
  };
  const bool has_other_rows = plan_.graph[node].stream != plan_.graph[index_].stream;
  const RowRange rows = has_other_rows ? step_rows_.at(node) : actual_.rows;
  return {plan_.graph,
          lifted_,
          node,
          plan_.timeline_of(node),
          plan_.options.numerics,
          rows,
          has_other_rows ? rows.begin : first_wrong_row,
          has_other_rows ? rows.begin : worst_row,
          !plan_.has_computed_input(node),
          index_,
          actual_,
          faultless_.values.exact,
          noise_for_generators_,
          std::bind_front(&TestRows::values_of, this),
          compute,
          std::bind_front(&TestRows::is_at_hand, this)};
}

std::set<size_t> TestRows::reached_by(const Hypothesis& hypothesis) const {
  std::set<size_t> reached;
  const auto is_reached = [&](size_t input) { return reached.contains(input); };
  for (const size_t node : suspects_) {
    if (hypothesis.ops.contains(node) || std::ranges::any_of(plan_.graph[node].inputs, is_reached))
      reached.insert(node);
  }
  return reached;
}

double TestRows::work_under(const Hypothesis* hypothesis, bool with_noise) const {
  const RowsByNode& rows = hypothesis != nullptr ? rows_under(*hypothesis) : step_rows_;
  double total = 0;
  for (const size_t node : hypothesis != nullptr ? reached_by(*hypothesis)
                                                 : std::set(suspects_.begin(), suspects_.end())) {
    const RowRange own = rows.at(node);
    double work =
        work_of(plan_, node, own, node == index_ ? actual_.cols : plan_.shape_of(node).cols());
    if (hypothesis != nullptr && hypothesis->runs_once_a_step && hypothesis->ops.contains(node))
      work *=
          1 + plan_.timeline_of(node)[own.end - 1].step - plan_.timeline_of(node)[own.begin].step;
    total += work * (with_noise ? noisy_work_factor(plan_, node) : 1);
  }
  return total;
}

Replayed TestRows::recompute(const Recomputer& before, const Hypothesis& hypothesis) const {
  Recomputer recomputer = before;
  const auto alteration = [&](size_t node) {
    return [&, node](Trial& trial) {
      if (node == index_) trial.outputs = outputs_;
      const auto op = hypothesis.ops.find(node);
      if (op == hypothesis.ops.end()) return;
      trial.value = hypothesis.value;
      trial.read = [&, run = trial.run](size_t other, RowRange rows) {
        return plan_.is_computed(other) && recomputer.holds(other, rows)
                   ? recomputer.values_of(other, rows, run)
                   : values_of(other, rows);
      };
      op->second(trial);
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

Matrix TestRows::values_under(const Hypothesis& hypothesis) const {
  return recompute(plain_, hypothesis).values.exact;
}

Replayed TestRows::replay_under(const Hypothesis& hypothesis) const {
  return recompute(noisy_, hypothesis);
}

}  // namespace lockstep
