#include "reference/programs/tiling.hpp"

#include <set>
#include <utility>

namespace lockstep::reference {
namespace {

// The step's axes, and then the view's lane.
size_t extent_of(const ProgramStep& step, const BufferView& view, size_t axis) {
  return axis < step.shape.size() ? step.shape[axis] : view.length;
}

bool goes_value_by_value(const ProgramStep& step) { return step.primitive->of_values != nullptr; }

// Puts an axis after the step's others. It joins the last of them if every view allows that.
void append_axis(ProgramStep& step, size_t size, std::span<const size_t> strides) {
  if (size == 1) return;
  bool joins = !step.shape.empty();
  for (size_t i = 0; joins && i < strides.size(); ++i)
    joins = step.views[i].strides.back() == size * strides[i];
  if (joins) {
    size *= step.shape.back();
    step.shape.pop_back();
    for (BufferView& view : step.views) view.strides.pop_back();
  }
  step.shape.push_back(size);
  for (size_t i = 0; i < strides.size(); ++i) step.views[i].strides.push_back(strides[i]);
}

}  // namespace

Tiling::Tiling(std::shared_ptr<const Program> formula)
    : formula_(std::move(formula)),
      count_(formula_->tile_axis.value().count),
      strides_(formula_->buffers.size(), unread) {
  strides_[0] = count_ > 1 ? formula_->tile_axis.value().stride : whole;
  // A buffer may turn out to be needed whole after its writers have been passed.
  for (bool changed = true; changed;) {
    changed = false;
    for (size_t index = formula_->steps.size(); index-- > 0;)
      changed |= pass_back(formula_->steps[index]);
  }
}

std::optional<Tiling::Split> Tiling::split_of(const ProgramStep& step) const {
  const BufferView& out = step.views[0];
  const size_t axes = step.shape.size() + (goes_value_by_value(step) ? 1 : 0);
  for (size_t axis = 0; is_cut(out.buffer) && axis < axes; ++axis) {
    if (out.strides[axis] == 0 || strides_[out.buffer] % out.strides[axis] != 0) continue;
    const Split split{axis, strides_[out.buffer] / out.strides[axis]};
    if (extent_of(step, out, axis) % (split.inner * count_) == 0 &&
        keeps_to_its_place(step, out, split))
      return split;
  }
  return std::nullopt;
}

// Whether no other axis carries the view from one place on the tile axis to another.
bool Tiling::keeps_to_its_place(const ProgramStep& step, const BufferView& view,
                                Split split) const {
  const size_t stride = view.strides[split.axis] * split.inner;
  const size_t period = stride * count_;
  if (stride == 0 || formula_->buffers[view.buffer].size % period != 0) return false;
  size_t reach = view.offset % period;
  for (size_t axis = 0; axis < view.strides.size(); ++axis) {
    const size_t extent = axis == split.axis ? split.inner : extent_of(step, view, axis);
    reach += (extent - 1) * (view.strides[axis] % period);
  }
  return reach < stride;
}

// From what is needed of a step's result to what is needed of its inputs. Returns whether that is
// news.
bool Tiling::pass_back(const ProgramStep& step) {
  if (!is_read(step.views[0].buffer)) return false;
  const std::optional<Split> split = split_of(step);
  bool changed = false;
  for (const BufferView& view : step.views) {
    const Buffer& buffer = formula_->buffers[view.buffer];
    size_t needed = split && keeps_to_its_place(step, view, *split)
                        ? view.strides[split->axis] * split->inner
                        : whole;
    // Of an input or a weight, a tile can read only one stretch.
    if (!buffer.values.empty() ||
        ((buffer.input || buffer.weight) && needed * count_ != buffer.size))
      needed = whole;
    size_t& stride = strides_[view.buffer];
    const size_t agreed = stride == unread || stride == needed ? needed : whole;
    changed |= std::exchange(stride, agreed) != agreed;
  }
  return changed;
}

size_t Tiling::values_by_place() const {
  size_t values = 0;
  for (size_t buffer = 0; buffer < strides_.size(); ++buffer)
    values += is_cut(buffer) ? formula_->buffers[buffer].size / count_ : 0;
  return values;
}

size_t Tiling::shared_values() const {
  size_t values = 0;
  std::set<size_t> counted;
  for (const ProgramStep& step : formula_->steps) {
    const std::optional<Split> split = split_of(step);
    for (const BufferView& view : step.views) {
      if (split && view.strides[split->axis] == 0 && counted.insert(view.buffer).second)
        values += formula_->buffers[view.buffer].size;
    }
  }
  return values;
}

ProgramStep Tiling::narrowed(const ProgramStep& step, size_t width) const {
  const Split split = split_of(step).value();
  const auto in_tile = [&](const BufferView& view, size_t distance) {
    if (!is_cut(view.buffer)) return distance;
    const size_t period = strides_[view.buffer] * count_;
    return distance / period * strides_[view.buffer] * width + distance % period;
  };
  ProgramStep part{step.primitive, {}, {}};
  for (const BufferView& view : step.views) {
    const size_t tile_stride = is_cut(view.buffer) ? 0 : view.strides[split.axis] * split.inner;
    part.views.push_back({view.buffer, in_tile(view, view.offset), view.length, {}, tile_stride});
  }
  const auto append = [&](size_t size, size_t axis, size_t times) {
    std::vector<size_t> strides;
    strides.reserve(step.views.size());
    for (const BufferView& view : step.views)
      strides.push_back(in_tile(view, view.strides[axis] * times));
    append_axis(part, size, strides);
  };
  const bool by_value = goes_value_by_value(step);
  for (size_t axis = 0; axis < step.shape.size() + (by_value ? 1 : 0); ++axis) {
    const size_t extent = extent_of(step, step.views[0], axis);
    if (axis == split.axis) {
      append(extent / count_ / split.inner, axis, count_ * split.inner);
      append(width, axis, split.inner);
    }
    append(axis == split.axis ? split.inner : extent, axis, 1);
  }
  // Value by value, the innermost axis serves as the lane.
  const bool has_lane = by_value && !part.shape.empty();
  for (size_t i = 0; i < part.views.size(); ++i) {
    if (by_value) part.views[i].length = has_lane ? part.shape.back() : 1;
    if (!has_lane)
      part.views[i].strides.push_back(in_tile(step.views[i], step.views[i].strides.back()));
  }
  if (has_lane) part.shape.pop_back();
  return part;
}

Program Tiling::tile(size_t width) const {
  std::vector<Buffer> buffers = formula_->buffers;
  for (size_t buffer = 0; buffer < buffers.size(); ++buffer) {
    if (!is_cut(buffer)) continue;
    Buffer& own = buffers[buffer];
    own.size = own.size / count_ * width;
    own.tile_stride = own.input || own.weight ? strides_[buffer] : 0;
  }
  std::vector<ProgramStep> steps;
  for (const ProgramStep& step : formula_->steps) {
    if (is_read(step.views[0].buffer))
      steps.push_back(divides(step) ? narrowed(step, width) : step);
  }
  return {0, std::move(buffers), std::move(steps), ""};
}

}  // namespace lockstep::reference
