#pragma once

#include <span>

#include "base/error.hpp"

// Arithmetic on shapes and strides that a file has given, and that may therefore be anything.
namespace lockstep::reference {

inline constexpr size_t most_values = size_t{1} << 40;

// Throws if the shape is empty of values or has more than `most`.
inline size_t count_of(std::span<const size_t> shape, size_t most = most_values) {
  size_t count = 1;
  for (const size_t extent : shape) {
    if (extent == 0 || extent > most / count) throw Error("a shape is empty or too large");
    count *= extent;
  }
  return count;
}

// Throws unless every value of the view is among the first `size`.
inline void require_within(size_t size, size_t offset, std::span<const size_t> shape,
                           std::span<const size_t> strides) {
  constexpr size_t most_axes = 16;
  count_of(shape);
  if (shape.size() != strides.size() || shape.size() > most_axes)
    throw Error("a view needs a stride for each axis, and at most {} axes", most_axes);
  bool fits = offset < size;
  for (size_t axis = 0; fits && axis < shape.size(); ++axis) {
    fits = shape[axis] == 1 || strides[axis] <= (size - 1 - offset) / (shape[axis] - 1);
    offset += (shape[axis] - 1) * strides[axis];
  }
  if (!fits) throw Error("a view reaches past the {} values that there are", size);
}

// Of the value that has this index in row-major order.
inline size_t offset_of(size_t index, std::span<const size_t> shape,
                        std::span<const size_t> strides) {
  size_t offset = 0;
  for (size_t axis = shape.size(); axis-- > 0; index /= shape[axis])
    offset += index % shape[axis] * strides[axis];
  return offset;
}

inline bool is_dense(std::span<const size_t> shape, std::span<const size_t> strides) {
  size_t expected = 1;
  for (size_t axis = shape.size(); axis-- > 0; expected *= shape[axis]) {
    if (shape[axis] > 1 && strides[axis] != expected) return false;
  }
  return true;
}

}  // namespace lockstep::reference
