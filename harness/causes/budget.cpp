#include "harness/causes/budget.hpp"

#include "harness/numerics/ensemble.hpp"
#include "reference/ops/as_program.hpp"
#include "reference/tensor/extents.hpp"

namespace lockstep {
namespace {

// Measured on one x86-64 core.
constexpr double per_call = 4000;
constexpr double per_value = 8;
constexpr double per_weight = 1;
constexpr double per_product = 0.06;
constexpr double per_key_value = 0.5;
constexpr double per_lane = 8;
constexpr double per_lane_value = 0.8;

// About 2 seconds, or one passing check if that is more. Confirming a named fault in later layers
// comes on top.
constexpr double least_budget = 1.8e9;

double work_of_steps(const reference::Program& program) {
  double work = 0;
  for (const reference::ProgramStep& step : program.steps) {
    size_t lanes = 1;
    for (const size_t size : step.shape) lanes *= size;
    const size_t length = std::ranges::max(step.views, {}, &reference::BufferView::length).length;
    work += per_lane +
            static_cast<double>(lanes) * (per_lane + per_lane_value * static_cast<double>(length));
  }
  return work;
}

// Some rows of a formula need their share of the steps that its tiles divide, and all of the
// others.
double work_of_formula(const reference::Formula& op, double rows) {
  const reference::Program& program = *op.bound.program;
  const double share = rows / static_cast<double>(program.length);
  const double calls = program.length == 1 ? rows : 1;
  double work = 0;
  for (const reference::Buffer& buffer : program.buffers)
    work += buffer.weight ? calls * per_value / 2 * static_cast<double>(buffer.size) : 0;
  for (const reference::ProgramStep& step : program.steps) {
    const auto lanes = static_cast<double>(reference::count_of(step.shape));
    const auto length = static_cast<double>(step.views.back().length);
    const double each = step.primitive->name == "dot" ? per_product : 2 * per_lane_value;
    work += per_call / 4 +
            (op.tiling->divides(step) ? share : calls) * lanes * (per_lane + each * length);
  }
  return work;
}

size_t histories_in(const Timeline& timeline, RowRange rows) {
  std::set<int32_t> sequences;
  for (size_t row = rows.begin; row < rows.end; ++row) sequences.insert(timeline[row].sequence);
  return sequences.size();
}

}  // namespace

double work_of(const ReplayPlan& plan, size_t node, RowRange rows, size_t cols) {
  using reference::OpKind;
  const reference::Node& own = plan.graph[node];
  const OpKind kind = reference::kind_of(own.op);
  const auto count = static_cast<double>(rows.size());
  const auto outputs = static_cast<double>(cols);
  double work = per_call + per_value * count * outputs;
  for (size_t i = 0; i < own.inputs.size(); ++i) {
    const size_t read =
        reference::reads_other_rows(own.op, i) ? plan.rows_read(node, i, rows).size() : rows.size();
    work += per_value * static_cast<double>(read * plan.shape_of(own.inputs[i]).cols());
  }
  if (kind == OpKind::Product || kind == OpKind::Experts) {
    const reference::CodedWeight& weight = *reference::large_weights(own.op);
    const double decoded = kind == OpKind::Product
                               ? outputs
                               : std::min(count * outputs, static_cast<double>(weight.rows));
    return work + static_cast<double>(weight.cols) *
                      (per_weight * decoded + per_product * count * outputs);
  }
  if (const reference::AttentionShape* shape = reference::attention_shape(own.op)) {
    const auto keys = static_cast<double>(std::min(shape->is_causal ? rows.end : SIZE_MAX,
                                                   plan.timeline_of(own.inputs.back()).longest()));
    return work +
           per_key_value * count * keys * static_cast<double>(shape->heads * shape->head_dim);
  }
  if (kind == OpKind::Sequence && !reference::has_steps(own.op)) {
    const auto width = static_cast<double>(plan.shape_of(node).width);
    return work + per_lane_value * static_cast<double>(rows.end) * outputs * std::min(width, 128.0);
  }
  if (const auto* formula = reference::formula_of(own.op))
    return work + work_of_formula(*formula, count);
  if (!reference::has_steps(own.op)) return work;
  const double runs = kind == OpKind::Sequence
                          ? static_cast<double>(histories_in(plan.timeline_of(node), rows))
                          : count;
  return work + runs * work_of_steps(*reference::as_program(own.op, cols).value().program);
}

double noisy_work_factor(const ReplayPlan& plan, size_t node) {
  constexpr double with_own_noise = 3;
  return with_own_noise +
         (plan.has_computed_input(node) ? static_cast<double>(plan.noisy_runs) : 0);
}

Budget::Budget(const ReplayPlan& plan, size_t judged_rows) {
  size_t all_rows = 1;
  double pass = 0;
  for (size_t node = 0; node < plan.graph.size(); ++node) {
    const size_t rows =
        plan.is_computed(node) ? plan.timeline_of(node).size() : plan.rows_to_judge(node).size();
    all_rows += plan.rows_to_judge(node).size();
    if (rows > 0)
      pass += noisy_work_factor(plan, node) *
              work_of(plan, node, {0, rows}, plan.shape_of(node).cols());
  }
  left_ = std::max(least_budget,
                   pass * static_cast<double>(judged_rows) / static_cast<double>(all_rows));
}

void Budget::spend(double work) {
  left_ -= work;
  if (whole_ != nullptr) whole_->spend(work);
}

bool Budget::spend_if_left(double work) {
  const bool is_left = work <= left_;
  if (is_left) spend(work);
  return is_left;
}

}  // namespace lockstep
