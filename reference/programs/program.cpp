#include "reference/programs/program.hpp"

#include <array>

#include "reference/tensor/extents.hpp"

namespace lockstep::reference {

Program::Program(size_t tokens, std::vector<Buffer> all_buffers, std::vector<ProgramStep> all_steps,
                 std::string as_json, std::optional<TileAxis> of_formula)
    : length(tokens),
      buffers(std::move(all_buffers)),
      steps(std::move(all_steps)),
      text(std::move(as_json)),
      tile_axis(of_formula),
      is_written_(buffers.size()),
      last_steps_(buffers.size()) {
  const size_t largest_buffer = size_t{1} << (tile_axis ? 36 : 31);
  if (buffers.empty() || steps.empty()) throw Error("it has no result");
  for (size_t index = 0; index < buffers.size(); ++index) {
    const Buffer& buffer = buffers[index];
    count_of({&buffer.size, 1}, largest_buffer);
    if (!buffer.values.empty() && buffer.values.size() != buffer.size)
      throw Error("buffer {} has {} values for {}", index, buffer.values.size(), buffer.size);
    if ((index == 0 || buffer.input) && buffer.size % std::max<size_t>(length, 1) != 0)
      throw Error("buffer {} has no row for each of {} tokens", index, length);
  }
  if (tile_axis &&
      (buffers[0].size % count_of(std::array{tile_axis->count, tile_axis->stride}) != 0 ||
       width_of(0) % count_of({&tile_axis->lane, 1}) != 0))
    throw Error("its result has no such axes as its tiles");
  const size_t largest = std::ranges::max_element(buffers, {}, &Buffer::size)->size;
  for (size_t index = 0; index < steps.size(); ++index) {
    concerning(fmt::format("step {}", index), [&] { require_valid(steps[index], largest); });
    for (const BufferView& view : steps[index].views) last_steps_[view.buffer] = index;
    is_written_[steps[index].views[0].buffer] = true;
  }
  last_steps_[0] = steps.size();
  if (!tile_axis) trim_buffers();
  find_constants();
}

void Program::require_valid(const ProgramStep& step, size_t largest) const {
  std::vector<size_t> lengths;
  for (const BufferView& view : step.views) {
    if (view.buffer >= buffers.size()) throw Error("there is no buffer {}", view.buffer);
    std::vector<size_t> shape = step.shape;
    shape.push_back(view.length);
    require_within(buffers[view.buffer].size, view.offset, shape, view.strides);
    lengths.push_back(view.length);
  }
  if (!step.primitive->accepts(lengths))
    throw Error("its views do not suit '{}'", step.primitive->name);
  // Along a stride of 0 a view could go on for ever, so the buffers bound the work too.
  if (count_of(step.shape) > largest || std::ranges::max(lengths) > largest)
    throw Error("it goes through more values than any buffer has");
}

// No memory is spent on values that no step reaches.
void Program::trim_buffers() {
  std::vector<size_t> reach(buffers.size(), 1);
  for (const ProgramStep& step : steps) {
    for (const BufferView& view : step.views) {
      size_t last = view.offset + (view.length - 1) * view.strides.back();
      for (size_t axis = 0; axis < step.shape.size(); ++axis)
        last += (step.shape[axis] - 1) * view.strides[axis];
      if (view.tile_stride > 0) last = buffers[view.buffer].size - 1;
      reach[view.buffer] = std::max(reach[view.buffer], last + 1);
    }
  }
  for (size_t index = 1; index < buffers.size(); ++index) {
    Buffer& buffer = buffers[index];
    if (!buffer.input && !buffer.weight && buffer.values.empty()) buffer.size = reach[index];
  }
}

size_t Program::peak_size() const {
  std::vector<bool> is_held(buffers.size());
  size_t held = 0;
  size_t peak = 0;
  for (size_t index = 0; index < steps.size(); ++index) {
    for (const BufferView& view : steps[index].views) {
      held += is_held[view.buffer] ? 0 : buffers[view.buffer].size;
      is_held[view.buffer] = true;
    }
    peak = std::max(peak, held);
    for (const BufferView& view : steps[index].views) {
      if (last_steps_[view.buffer] != index || !is_held[view.buffer]) continue;
      held -= buffers[view.buffer].size;
      is_held[view.buffer] = false;
    }
  }
  return peak;
}

// Constants are computed before all else. So one that is read, and then changed, is none.
void Program::find_constants() {
  const auto moves = [&](const BufferView& view) {
    return view.tile_stride + buffers[view.buffer].tile_stride > 0;
  };
  const bool is_a_tile = std::ranges::any_of(
      steps, [&](const ProgramStep& step) { return std::ranges::any_of(step.views, moves); });
  is_constant_.assign(buffers.size(), true);
  for (size_t index = 0; index < buffers.size(); ++index)
    is_constant_[index] = index > 0 && length == 0 && buffers[index].tile_stride == 0 &&
                          (is_a_tile || !buffers[index].input);
  for (bool changed = true; changed;) {
    changed = false;
    std::vector<bool> was_read(buffers.size());
    for (const ProgramStep& step : steps) {
      const size_t out = step.views[0].buffer;
      const auto is_fixed = [&](const BufferView& view) {
        return is_constant(view.buffer) && !moves(view);
      };
      if (std::ranges::all_of(step.views, is_fixed) && !was_read[out]) continue;
      changed = changed || is_constant_[out];
      is_constant_[out] = false;
      for (const BufferView& view : step.views) was_read[view.buffer] = true;
    }
  }
}

bool Program::only_moves() const {
  return std::ranges::all_of(steps, [&](const ProgramStep& step) {
    if (step.primitive->dependence != Dependence::Copied) return false;
    const Buffer& source = buffers[step.views[1].buffer];
    const bool rounds =
        source.dtype == Dtype::F32 && buffers[step.views[0].buffer].dtype != Dtype::F32;
    return !rounds && !source.weight;
  });
}

}  // namespace lockstep::reference
