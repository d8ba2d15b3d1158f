#pragma once

#include "harness/causes/suspect.hpp"
#include "reference/ops/as_program.hpp"

namespace lockstep::generators {

// A copy of a program, to be changed.
struct ProgramEdit {
  std::vector<reference::Buffer> buffers;
  std::vector<reference::ProgramStep> steps;
  std::vector<std::shared_ptr<const reference::AssembledWeight>> weights;

  // A view like `like` that has this value everywhere.
  reference::BufferView constant(double value, reference::BufferView like);
  // Multiplies a whole buffer just before a step.
  void scale(size_t buffer, size_t before_step, double factor);
};

// The other steps move values about, or work out masks and indices.
bool is_arithmetic(const reference::Program& program, const reference::ProgramStep& step);
// As one more input than the trial's op has.
bool takes_positions(const reference::Program& program, const Trial& trial);

// Makes the op `bound` after edit(copy, the trial's value).
Alteration edited(const reference::BoundProgram& bound,
                  std::function<void(ProgramEdit& copy, double value)> edit);

}  // namespace lockstep::generators
