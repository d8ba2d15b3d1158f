#pragma once

#include <cstddef>
#include <functional>
#include <vector>

namespace lockstep::reference {

// A matrix among other values, with any strides.
struct Sheet {
  double* data = nullptr;
  size_t rows = 0;
  size_t cols = 0;
  size_t row_stride = 0;
  size_t col_stride = 0;

  double& at(size_t row, size_t col) const { return data[row * row_stride + col * col_stride]; }
  Sheet transposed() const { return {data, cols, rows, col_stride, row_stride}; }
  bool is_by_column() const { return row_stride == 1 && col_stride > 1; }

  // Calls visit(row, col) in the order of memory.
  template <typename Visit>
  void for_each(const Visit& visit) const {
    const bool by_column = is_by_column();
    for (size_t outer = 0; outer < (by_column ? cols : rows); ++outer) {
      if (by_column) {
        for (size_t row = 0; row < rows; ++row) visit(row, outer);
      } else {
        for (size_t col = 0; col < cols; ++col) visit(outer, col);
      }
    }
  }

  // A dense sheet of this shape in `memory`, that holds value(row, col).
  template <typename Value>
  Sheet alike(std::vector<double>& memory, const Value& value) const {
    memory.resize(rows * cols);
    const Sheet dense = is_by_column() ? Sheet{memory.data(), rows, cols, 1, rows}
                                       : Sheet{memory.data(), rows, cols, cols, 1};
    for_each([&](size_t row, size_t col) { dense.at(row, col) = value(row, col); });
    return dense;
  }
};

// out[m][n] becomes the sum over k of left[m][k] * right[n][k].
using Multiply = std::function<void(Sheet left, Sheet right, Sheet out)>;

}  // namespace lockstep::reference
