// A value inside a norm, RoPE or any other program that takes each token alone is in another order,
// from another row, or zero. The program runs up to that value, and then on from the changed one.

#include <fmt/format.h>

#include "harness/changes/functions.hpp"
#include "harness/changes/orders.hpp"
#include "harness/changes/program_edit.hpp"
#include "harness/changes/row_moves.hpp"

namespace lockstep::changes {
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
Suppose stopping_at(const Operand& operand) {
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

Matrix values_of(const Operand& operand, const Clue& clue, RowRange rows) {
  Trial trial(clue.node, clue.timeline, rows, clue.numerics, {});
  for (const size_t input : clue.node.inputs)
    trial.inputs.push_back(trial.keep(clue.read(clue.graph[input].site, rows)));
  stopping_at(operand)(trial, {}, clue);
  return trial.evaluate();
}

// change(values, of_rows) may ask for the operand's right values in other rows.
using ChangeValues =
    std::function<void(Matrix& values, const std::function<Matrix(RowRange)>& of_rows)>;

Suppose with_changed(const Operand& operand, ChangeValues change) {
  return [operand, change = std::move(change)](Trial& trial, const Guess& guess, const Clue& clue) {
    Matrix values = values_of(operand, clue, trial.rows);
    change(values, [&](RowRange rows) { return values_of(operand, clue, rows); });
    const size_t input =
        trial.inputs.size() + (takes_positions(*operand.bound.program, trial) ? 1 : 0);
    edited(operand.bound, [&](ProgramEdit& copy, double) {
      // A copy rounds it as the engine rounds the operand.
      const size_t given = copy.buffers.size();
      copy.buffers.push_back({operand.size(), reference::Dtype::F32, {}, input});
      copy.buffers.push_back({operand.size(), copy.buffers[operand.buffer()].dtype});
      copy.steps[operand.step].views[operand.view].buffer = given + 1;
      copy.steps.insert(copy.steps.begin(), operand.copy(given, given + 1));
    })(trial, guess, clue);
    trial.inputs.push_back(trial.keep(std::move(values)));
  };
}

void add_changes_of(const Operand& operand, const std::string& name, const Suspect& suspect,
                    Changes& changes) {
  const auto add = [&](std::string_view fault, const std::string& what, ChangeValues change) {
    changes.push_back({&fault_named(fault), fmt::format("{} {}", name, what),
                       with_changed(operand, std::move(change)),
                       fmt::format("{} {} {}", operand.step, operand.view, what)});
    changes.back().odds = fault == "not-written" ? 0.4 : 0.05;
  };
  add("not-written", "is 0",
      [](Matrix& values, const auto&) { std::ranges::fill(values.values, 0); });
  if (!is_arithmetic(*operand.bound.program, operand.bound.program->steps[operand.step])) return;
  for (const RowMove& move : row_moves(suspect.clue)) {
    add("wrong-input", fmt::format("is from {}", move.words),
        [move, &timeline = suspect.clue.timeline](Matrix& values, const auto& of_rows) {
          move.apply(timeline, of_rows, values);
        });
  }
  const size_t width = head_width(suspect.node(), suspect.clue.graph);
  for (const auto& [words, order] :
       usual_orders(operand.size(), operand.size() % width == 0 ? width : operand.size())) {
    add("permuted", "has its " + words,
        [moved = order](Matrix& values, const auto&) { reorder(moved, values); });
  }
}

}  // namespace

void in_intermediates(const Suspect& suspect, Changes& changes) {
  const auto bound = reference::as_program(suspect.node().op, suspect.cols());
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
                                 step.primitive->name, index, name_of(suspect.node())),
                     suspect, changes);
    }
  }
}

}  // namespace lockstep::changes
