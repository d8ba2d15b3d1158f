#include "reference/programs/machine.hpp"

#include <unistd.h>

#include <array>

#include "base/error.hpp"

namespace lockstep::reference {
namespace {

constexpr size_t most_views = 4;

double memory_of_this_machine() {
  return static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE));
}

}  // namespace

Machine::Machine(const BoundProgram& bound, const Arithmetic& arithmetic)
    : bound_(bound),
      program_(*bound.program),
      arithmetic_(arithmetic),
      constants_(program_.buffers.size()) {
  if (const double bytes = bytes_for_a_run(); bytes > memory_of_this_machine()) {
    throw Error(
        "an op over {} tokens needs {:.0f} GB, which is more than there is; use fewer tokens",
        program_.length, bytes / 1e9);
  }
  for (size_t index = 0; index < constants_.size(); ++index) {
    if (program_.is_constant(index)) constants_[index] = first_values(program_.buffers[index], {});
  }
  run_steps(true, {}, constants_);
}

double Machine::bytes_for_a_run() const {
  return static_cast<double>(program_.peak_size() * arithmetic_.planes() * sizeof(double));
}

size_t Machine::runs_that_fit() const {
  return std::max<size_t>(1, static_cast<size_t>(memory_of_this_machine() / 2 / bytes_for_a_run()));
}

std::vector<double> Machine::run(const Fill& fill) const {
  Memory memory(program_.buffers.size());
  run_steps(false, fill, memory);
  return memory[0].empty() ? first_values(program_.buffers[0], fill) : std::move(memory[0]);
}

std::vector<double> Machine::first_values(const Buffer& buffer, const Fill& fill) const {
  std::vector<double> planes(buffer.size * arithmetic_.planes());
  const std::span values(planes.data(), buffer.size);
  std::ranges::copy(buffer.values, values.begin());
  if (buffer.weight) bound_.weights[*buffer.weight]->read(0, 1, values);
  if (buffer.input) fill(*buffer.input, values);
  if (buffer.weight || buffer.input || !buffer.values.empty()) arithmetic_.start(buffer, planes);
  return planes;
}

void Machine::run_steps(bool of_constants, const Fill& fill, Memory& memory) const {
  for (size_t index = 0; index < program_.steps.size(); ++index) {
    const ProgramStep& step = program_.steps[index];
    if (program_.is_constant(step.views[0].buffer) != of_constants) continue;
    std::array<double*, most_views> starts{};
    for (size_t i = 0; i < step.views.size(); ++i) {
      const size_t buffer = step.views[i].buffer;
      std::vector<double>& values = (program_.is_constant(buffer) ? constants_ : memory)[buffer];
      if (values.empty()) values = first_values(program_.buffers[buffer], fill);
      starts[i] = values.data() + step.views[i].offset;
    }
    run_step(step, std::span(starts).first(step.views.size()));
    for (const BufferView& view : step.views) {
      if (!of_constants && program_.last_step_using(view.buffer) == index)
        memory[view.buffer] = std::vector<double>();
    }
  }
}

void Machine::run_step(const ProgramStep& step, std::span<double* const> starts) const {
  const size_t count = starts.size() * arithmetic_.planes();
  std::array<Lane, 2 * most_views> lanes;
  for (size_t i = 0; i < count; ++i) {
    const BufferView& view = step.views[i % starts.size()];
    const size_t plane = i / starts.size() * program_.buffers[view.buffer].size;
    lanes[i] = {starts[i % starts.size()] + plane, view.strides.back(), view.length};
  }
  const auto go_through = [&](const auto& self, size_t axis) -> void {
    if (axis == step.shape.size()) return arithmetic_.apply(step, std::span(lanes).first(count));
    const auto at_start = lanes;
    for (size_t index = 0; index < step.shape[axis]; ++index) {
      for (size_t i = 0, view = 0; i < count; ++i, view = view + 1 < starts.size() ? view + 1 : 0)
        lanes[i].data = at_start[i].data + index * step.views[view].strides[axis];
      self(self, axis + 1);
    }
  };
  go_through(go_through, 0);
}

}  // namespace lockstep::reference
