#pragma once

#include <array>
#include <cstddef>

namespace lockstep::reference {

using Extents = std::array<size_t, 4>;  // the innermost axis first, as ggml has them

// Some values of a flat list, as a tensor.
struct View {
  static View dense(const Extents& shape) {
    return {0, shape, {1, shape[0], shape[0] * shape[1], shape[0] * shape[1] * shape[2]}};
  }

  size_t size() const { return shape[0] * shape[1] * shape[2] * shape[3]; }

  bool is_dense() const {
    const View wanted = dense(shape);
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] > 1 && strides[axis] != wanted.strides[axis]) return false;
    }
    return true;
  }

  // Some of one axis.
  View narrowed(size_t axis, size_t first, size_t count) const {
    View part = *this;
    part.offset += first * strides.at(axis);
    part.shape[axis] = count;
    return part;
  }

  size_t offset = 0;
  Extents shape = {1, 1, 1, 1};
  Extents strides = {};
};

}  // namespace lockstep::reference
