#include "harness/changes/program_edit.hpp"

#include "harness/changes/functions.hpp"

namespace lockstep::changes {

reference::BufferView ProgramEdit::constant(double value, reference::BufferView like) {
  buffers.push_back({1, reference::Dtype::F32, {value}});
  std::ranges::fill(like.strides, 0);
  return {buffers.size() - 1, 0, like.length, like.strides};
}

void ProgramEdit::scale(size_t buffer, size_t before_step, double factor) {
  const reference::BufferView whole{buffer, 0, buffers[buffer].size, {1}};
  steps.insert(steps.begin() + static_cast<ptrdiff_t>(before_step),
               {&primitive_named("mul"), {}, {whole, whole, constant(factor, whole)}});
}

Suppose edited(const reference::BoundProgram& bound,
               std::function<void(ProgramEdit& copy, double value)> edit) {
  return [bound, edit = std::move(edit)](Trial& trial, const Guess& guess, const Clue& /*clue*/) {
    const reference::Program& program = *bound.program;
    ProgramEdit copy{program.buffers, program.steps, bound.weights};
    edit(copy, guess.value);
    const auto takes_positions = [&](const reference::Buffer& buffer) {
      return buffer.input == trial.inputs.size();
    };
    if (std::ranges::any_of(program.buffers, takes_positions)) {
      const reference::Given positions{reference::Given::What::Positions};
      trial.inputs.push_back(trial.keep(positions.formula(trial.call())));
    }
    trial.op =
        reference::op_of({std::make_shared<reference::Program>(
                              program.length, std::move(copy.buffers), std::move(copy.steps), ""),
                          std::move(copy.weights)});
  };
}

}  // namespace lockstep::changes
