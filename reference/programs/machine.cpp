#include "reference/programs/machine.hpp"

#include <unistd.h>

#include <array>

#include "base/error.hpp"
#include "base/progress.hpp"

namespace lockstep::reference {
namespace {

constexpr size_t most_views = 4;

double memory_of_this_machine() {
  return static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE));
}

// The two axes of a dot product along which one factor stays while the other moves. An axis that
// the step lacks is past its shape.
struct ProductAxes {
  size_t left;
  size_t right;
};

std::optional<ProductAxes> axes_of_product(const ProgramStep& step) {
  constexpr size_t least_work = 256;
  const std::vector<BufferView>& views = step.views;
  if (step.primitive->name != "dot" || views.size() != 3 || views[0].buffer == views[1].buffer ||
      views[0].buffer == views[2].buffer)
    return std::nullopt;
  size_t results = 1;
  const auto longest_moving_only = [&](const BufferView& moving, const BufferView& staying) {
    std::pair<size_t, size_t> longest{1, step.shape.size()};
    for (size_t axis = 0; axis < step.shape.size(); ++axis) {
      if (moving.strides[axis] > 0 && staying.strides[axis] == 0 &&
          step.shape[axis] > longest.first)
        longest = {step.shape[axis], axis};
    }
    results *= longest.first;
    return longest.second;
  };
  const ProductAxes axes{longest_moving_only(views[1], views[2]),
                         longest_moving_only(views[2], views[1])};
  if (results == 1 || results * views[1].length < least_work) return std::nullopt;
  return axes;
}

// The second plane of an exact buffer. Nothing writes it.
double no_error = 0;

}  // namespace

Machine::Machine(const BoundProgram& bound, const Arithmetic& arithmetic, const Fill& fill,
                 Multiply multiply)
    : bound_(bound),
      program_(*bound.program),
      arithmetic_(arithmetic),
      multiply_(std::move(multiply)),
      constants_(program_.buffers.size()) {
  if (const double bytes = bytes_for_a_run(); bytes > memory_of_this_machine()) {
    throw Error("an op{} needs {:.0f} GB, which is more than there is; use {}",
                program_.length > 0 ? fmt::format(" over {} tokens", program_.length) : "",
                bytes / 1e9, program_.length > 0 ? "fewer tokens" : "smaller inputs");
  }
  std::vector<bool> is_kept(constants_.size());  // for the runs
  for (const ProgramStep& step : program_.steps) {
    if (program_.is_constant(step.views[0].buffer)) continue;
    for (const BufferView& view : step.views)
      is_kept[view.buffer] = program_.is_constant(view.buffer);
  }
  for (size_t index = 0; index < program_.steps.size(); ++index) {
    const ProgramStep& step = program_.steps[index];
    if (!program_.is_constant(step.views[0].buffer)) continue;
    run_step(step, fill, 0, constants_);
    for (const BufferView& view : step.views) {
      if (program_.last_step_using(view.buffer) == index && !is_kept[view.buffer])
        constants_[view.buffer] = std::vector<double>();
    }
  }
  for (size_t buffer = 0; buffer < constants_.size(); ++buffer) {
    if (is_kept[buffer] && constants_[buffer].empty())
      constants_[buffer] = first_values(buffer, fill);
  }
}

double Machine::bytes_for_a_run() const {
  return static_cast<double>(program_.peak_size() * arithmetic_.planes() * sizeof(double));
}

size_t Machine::runs_that_fit() const {
  return std::max<size_t>(1, static_cast<size_t>(memory_of_this_machine() / 2 / bytes_for_a_run()));
}

std::vector<double> Machine::run(const Fill& fill, size_t tile_place) const {
  Memory memory(program_.buffers.size());
  for (size_t index = 0; index < program_.steps.size(); ++index) {
    const ProgramStep& step = program_.steps[index];
    if (program_.is_constant(step.views[0].buffer)) continue;
    if (program_.length > 0) throw_if_interrupted();  // a scan can take many seconds
    run_step(step, fill, tile_place, memory);
    for (const BufferView& view : step.views) {
      if (program_.last_step_using(view.buffer) == index)
        memory[view.buffer] = std::vector<double>();
    }
  }
  return memory[0].empty() ? first_values(0, fill) : std::move(memory[0]);
}

size_t Machine::planes_of(size_t buffer) const {
  const bool is_exact =
      buffer > 0 && !program_.is_written(buffer) && arithmetic_.is_exact(program_.buffers[buffer]);
  return is_exact ? 1 : arithmetic_.planes();
}

std::vector<double> Machine::first_values(size_t index, const Fill& fill, size_t tile_place) const {
  const Buffer& buffer = program_.buffers[index];
  std::vector<double> planes(buffer.size * planes_of(index));
  const std::span values(planes.data(), buffer.size);
  std::ranges::copy(buffer.values, values.begin());
  const size_t first = tile_place * buffer.tile_stride;
  if (buffer.weight) bound_.weights[*buffer.weight]->read(first, 1, values);
  if (buffer.input) fill(*buffer.input, first, values);
  if ((buffer.weight || buffer.input || !buffer.values.empty()) && planes.size() > buffer.size)
    arithmetic_.start(buffer, planes);
  return planes;
}

void Machine::run_step(const ProgramStep& step, const Fill& fill, size_t tile_place,
                       Memory& memory) const {
  const size_t views = step.views.size();
  const size_t count = views * arithmetic_.planes();
  std::array<Lane, 2 * most_views> lanes;
  std::array<const size_t*, 2 * most_views> strides{};  // null for a plane that is not held
  for (size_t i = 0; i < count; ++i) {
    const BufferView& view = step.views[i % views];
    std::vector<double>& held =
        (program_.is_constant(view.buffer) ? constants_ : memory)[view.buffer];
    if (held.empty()) held = first_values(view.buffer, fill, tile_place);
    const size_t plane = i / views * program_.buffers[view.buffer].size;
    lanes[i] = {&no_error, 0, view.length};
    if (plane == held.size()) continue;
    lanes[i] = {&held[plane + view.offset + tile_place * view.tile_stride], view.strides.back(),
                view.length};
    strides[i] = view.strides.data();
  }
  const auto stride_of = [&](size_t i, size_t axis) {
    return strides[i] != nullptr && axis < step.shape.size() ? strides[i][axis] : 0;
  };
  const auto multiply_along = [&](ProductAxes axes) {
    const auto extent = [&](size_t axis) {
      return axis < step.shape.size() ? step.shape[axis] : 1;
    };
    std::array<Sheet, 2 * most_views> sheets;
    for (size_t i = 0; i < count; ++i) {
      const size_t axis = i % views == 2 ? axes.right : axes.left;
      sheets[i] = {lanes[i].data, extent(axis), lanes[i].size, stride_of(i, axis), lanes[i].stride};
      if (i % views > 0) continue;
      sheets[i].cols = extent(axes.right);
      sheets[i].col_stride = stride_of(i, axes.right);
    }
    arithmetic_.apply(step, std::span(sheets).first(count), multiply_);
  };
  const std::optional<ProductAxes> product = multiply_ ? axes_of_product(step) : std::nullopt;
  const auto go_through = [&](const auto& self, size_t axis) -> void {
    if (axis == step.shape.size())
      return product ? multiply_along(*product)
                     : arithmetic_.apply(step, Lanes(lanes).first(count));
    if (product && (axis == product->left || axis == product->right)) return self(self, axis + 1);
    const auto at_start = lanes;
    for (size_t index = 0; index < step.shape[axis]; ++index) {
      for (size_t i = 0; i < count; ++i)
        lanes[i].data = at_start[i].data + index * stride_of(i, axis);
      self(self, axis + 1);
    }
  };
  go_through(go_through, 0);
}

}  // namespace lockstep::reference
