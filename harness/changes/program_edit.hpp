#pragma once

#include "harness/changes/change.hpp"
#include "reference/ops/as_program.hpp"

namespace lockstep::changes {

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

// Supposes that the op is `bound` after edit(copy, the guess's value).
Suppose edited(const reference::BoundProgram& bound,
               std::function<void(ProgramEdit& copy, double value)> edit);

}  // namespace lockstep::changes
