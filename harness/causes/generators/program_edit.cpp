#include "harness/causes/generators/program_edit.hpp"

#include "harness/causes/generators/functions.hpp"

namespace lockstep::generators {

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

bool is_arithmetic(const reference::Program& program, const reference::ProgramStep& step) {
  using enum reference::Dependence;
  const std::array kinds{Smooth, Cancelling, Sum, RunningSum, Dot, Softmax};
  return std::ranges::count(kinds, step.primitive->dependence) > 0 &&
         program.buffers[step.views[0].buffer].dtype != reference::Dtype::Integer;
}

bool takes_positions(const reference::Program& program, const Trial& trial) {
  return std::ranges::count(program.buffers, trial.inputs.size(), &reference::Buffer::input) > 0;
}

Alteration edited(const reference::BoundProgram& bound,
                  std::function<void(ProgramEdit& copy, double value)> edit) {
  return [bound, edit = std::move(edit)](Trial& trial) {
    const reference::Program& program = *bound.program;
    ProgramEdit copy{program.buffers, program.steps, bound.weights};
    edit(copy, trial.value);
    if (takes_positions(program, trial)) {
      const reference::Given positions{reference::Given::What::Positions};
      trial.inputs.push_back(trial.keep(positions.formula(trial.call())));
    }
    trial.op = reference::op_of(
        {std::make_shared<reference::Program>(program.length, std::move(copy.buffers),
                                              std::move(copy.steps), "", program.tile_axis),
         std::move(copy.weights)});
  };
}

}  // namespace lockstep::generators
