// A value inside a norm, RoPE or any other program that takes each token alone is in another order,
// from another row, or zero. The program runs up to that value, and then on from the changed one.

#include <fmt/format.h>

#include "harness/causes/generators/functions.hpp"
#include "harness/causes/generators/generators.hpp"
#include "harness/causes/generators/orders.hpp"
#include "harness/causes/generators/program_edit.hpp"
#include "harness/causes/generators/row_moves.hpp"

namespace lockstep::generators {
namespace {

using reference::BoundProgram;
using reference::BufferView;

// An operand of one step.
struct Operand {
  BoundProgram bound;
  size_t step;
  size_t view;

  size_t buffer() const { return bound.program->steps[step].views[view].buffer; }
  size_t size() const { return bound.program->buffers[buffer()].size; }
  reference::ProgramStep copy(size_t from, size_t to) const {
    return {&primitive_named("copy"), {}, {{to, 0, size(), {1}}, {from, 0, size(), {1}}}};
  }
};

// The program's old result moves to a buffer of its own.
Alteration stopping_at(const Operand& operand) {
  return edited(operand.bound, [operand](ProgramEdit& copy, double) {
    const size_t old_result = copy.buffers.size();
    copy.buffers.push_back(reference::Buffer(copy.buffers[0]));
    copy.buffers[0] = {operand.size()};
    copy.steps.resize(operand.step);
    for (reference::ProgramStep& step : copy.steps) {
      for (BufferView& view : step.views) view.buffer = view.buffer == 0 ? old_result : view.buffer;
    }
    copy.steps.push_back(operand.copy(operand.buffer() == 0 ? old_result : operand.buffer(), 0));
  });
}

Matrix values_of(const Operand& operand, const Trial& whole, RowRange rows) {
  Trial trial(whole.node, whole.timeline, rows, whole.numerics, {});
  for (const size_t input : whole.node.inputs)
    trial.inputs.push_back(trial.keep(whole.read(input, rows)));
  stopping_at(operand)(trial);
  return trial.evaluate();
}

// change(values, of_rows) may ask for the operand's right values in other rows.
using ChangeValues =
    std::function<void(Matrix& values, const std::function<Matrix(RowRange)>& of_rows)>;

Alteration with_changed(const Operand& operand, ChangeValues change) {
  return [operand, change = std::move(change)](Trial& trial) {
    Matrix values = values_of(operand, trial, trial.rows);
    change(values, [&](RowRange rows) { return values_of(operand, trial, rows); });
    const size_t input =
        trial.inputs.size() + (takes_positions(*operand.bound.program, trial) ? 1 : 0);
    edited(operand.bound, [&](ProgramEdit& copy, double) {
      // A copy rounds it as the engine rounds the operand.
      const size_t given = copy.buffers.size();
      copy.buffers.push_back({operand.size(), reference::Dtype::F32, {}, input});
      copy.buffers.push_back({operand.size(), copy.buffers[operand.buffer()].dtype});
      copy.steps[operand.step].views[operand.view].buffer = given + 1;
      copy.steps.insert(copy.steps.begin(), operand.copy(given, given + 1));
    })(trial);
    trial.inputs.push_back(trial.keep(std::move(values)));
  };
}

void add_changes_of(const Operand& operand, const std::string& name, Suspect& suspect) {
  const auto add = [&](std::string_view fault, const std::string& what, double odds,
                       ChangeValues change) {
    suspect.add(fault, fmt::format("{} {}", name, what), with_changed(operand, std::move(change)))
        .with_key(fmt::format("{} {} {}", operand.step, operand.view, what))
        .with_odds(odds);
  };
  add("not-written", "is 0", 0.4,
      [](Matrix& values, const auto&) { std::ranges::fill(values.values, 0); });
  if (!is_arithmetic(*operand.bound.program, operand.bound.program->steps[operand.step])) return;
  for (const RowMove& move : row_moves(suspect)) {
    add("wrong-input", fmt::format("is from {}", move.words), 0.05,
        [move, &timeline = suspect.timeline](Matrix& values, const auto& of_rows) {
          move.apply(timeline, of_rows, values);
        });
  }
  const size_t width = head_width(suspect.node, suspect.graph);
  for (const auto& [words, order] :
       usual_orders(operand.size(), operand.size() % width == 0 ? width : operand.size())) {
    add("permuted", "has its " + words, 0.05,
        [moved = order](Matrix& values, const auto&) { reorder(moved, values); });
  }
}

}  // namespace

void in_intermediates(Suspect& suspect) {
  const auto bound = reference::as_program(suspect.node.op, suspect.cols());
  if (!bound || bound->program->length > 0) return;
  const reference::Program& program = *bound->program;
  for (size_t index = 0; index < program.steps.size(); ++index) {
    const reference::ProgramStep& step = program.steps[index];
    for (size_t view = 1; view < step.views.size(); ++view) {
      const size_t buffer = step.views[view].buffer;
      if (program.is_constant(buffer) || program.buffers[buffer].dtype == reference::Dtype::Integer)
        continue;
      const std::string_view which = step.views.size() == 2 ? "" : view == 1 ? "first " : "second ";
      add_changes_of({*bound, index, view},
                     fmt::format("the {}operand of {} in step {} of {}", which,
                                 step.primitive->name, index, name_of(suspect.node)),
                     suspect);
    }
  }
}

}  // namespace lockstep::generators
