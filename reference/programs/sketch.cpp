#include "reference/programs/sketch.hpp"

#include "base/named.hpp"
#include "reference/tensor/extents.hpp"

namespace lockstep::reference {
namespace {

Extents largest_of(const std::vector<Sketch::Tensor>& tensors) {
  Extents shape{1, 1, 1, 1};
  for (const Sketch::Tensor& tensor : tensors) {
    for (size_t axis = 0; axis < shape.size(); ++axis)
      shape[axis] = std::max(shape[axis], tensor.view.shape[axis]);
  }
  return shape;
}

}  // namespace

Sketch::Tensor Sketch::input(size_t node, size_t size, Dtype dtype, const View& view) {
  buffers_.push_back({.size = size, .dtype = dtype, .input = nodes_.size()});
  nodes_.push_back(node);
  return {buffers_.size() - 1, view};
}

Sketch::Tensor Sketch::values(std::vector<double> all, const View& view) {
  buffers_.push_back({all.size(), Dtype::F32, std::move(all)});
  return {buffers_.size() - 1, view};
}

Sketch::Tensor Sketch::weight(std::shared_ptr<const AssembledWeight> values, const View& view) {
  buffers_.push_back({.size = values->size(), .weight = weights_.size()});
  weights_.push_back(std::move(values));
  return {buffers_.size() - 1, view};
}

Sketch::Tensor Sketch::zeros(const Extents& shape) {
  constexpr size_t widest_row = size_t{1} << 27;
  buffers_.push_back({count_of(shape, widest_row), dtype_});
  return {buffers_.size() - 1, View::dense(shape)};
}

Sketch::Tensor Sketch::map(std::string_view primitive, const std::vector<Tensor>& inputs) {
  const Tensor out = zeros(largest_of(inputs));
  map_into(primitive, out, inputs);
  return out;
}

// Each axis is cut in two, [repeats, period], so that a shorter one can repeat.
void Sketch::map_into(std::string_view primitive, const Tensor& out, std::vector<Tensor> inputs) {
  inputs.insert(inputs.begin(), out);
  ProgramStep step{&require_named(primitives(), primitive, "primitive"), {}, {}};
  for (const Tensor& tensor : inputs)
    step.views.push_back({tensor.buffer, tensor.view.offset, 1, {}});
  for (size_t axis = out.view.shape.size(); axis-- > 0;) {
    const size_t size = out.view.shape[axis];
    size_t period = size;
    for (const Tensor& tensor : inputs) {
      if (tensor.view.shape[axis] > 1) period = std::min(period, tensor.view.shape[axis]);
    }
    for (const bool is_period : {false, true}) {
      const size_t extent = is_period ? period : size / period;
      if (extent == 1) continue;
      step.shape.push_back(extent);
      for (size_t i = 0; i < inputs.size(); ++i) {
        const size_t own = inputs[i].view.shape[axis];
        if (size % period != 0 || (own != 1 && own != period && own != size))
          throw Error("its sources' shapes do not fit together");
        const bool moves = is_period ? own > 1 : own == size;
        step.views[i].strides.push_back(
            moves ? inputs[i].view.strides[axis] * (is_period ? 1 : period) : 0);
      }
    }
  }
  for (BufferView& view : step.views) {
    if (step.shape.empty()) view.strides = {0};
    view.length = step.shape.empty() ? 1 : step.shape.back();
  }
  if (!step.shape.empty()) step.shape.pop_back();
  steps_.push_back(std::move(step));
}

Sketch::Tensor Sketch::along(std::string_view primitive, size_t length,
                             const std::vector<Tensor>& inputs) {
  Extents shape = largest_of(inputs);
  shape[0] = length;
  const Tensor out = zeros(shape);
  along_into(primitive, out, inputs);
  return out;
}

void Sketch::along_into(std::string_view primitive, const Tensor& out,
                        const std::vector<Tensor>& inputs) {
  std::vector<Tensor> all{out};
  all.insert(all.end(), inputs.begin(), inputs.end());
  const Extents shape = largest_of(all);
  ProgramStep step{
      &require_named(primitives(), primitive, "primitive"), {shape[3], shape[2], shape[1]}, {}};
  for (const auto& [buffer, view] : all) {
    step.views.push_back({buffer, view.offset, view.shape[0], {}});
    for (size_t axis = shape.size(); axis-- > 0;)
      step.views.back().strides.push_back(view.shape[axis] > 1 ? view.strides[axis] : 0);
  }
  steps_.push_back(std::move(step));
}

BoundProgram Sketch::finish(const Tensor& result, Dtype dtype, std::string as_json) && {
  buffers_[0] = {result.view.size(), dtype};
  if (dtype == Dtype::Integer) buffers_[result.buffer].dtype = dtype;
  copy(result, {0, View::dense(result.view.shape)});
  return {std::make_shared<Program>(0, std::move(buffers_), std::move(steps_), std::move(as_json)),
          std::move(weights_)};
}

}  // namespace lockstep::reference
