#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

namespace lockstep {

// Rows [begin, end) of a run.
struct RowRange {
  size_t begin = 0;
  size_t end = 0;

  size_t size() const { return end - begin; }
  bool operator==(const RowRange&) const = default;
};

// Some consecutive rows of a tensor, in f64. Rows keep the numbers they have in the whole tensor.
struct Matrix {
  Matrix() = default;
  Matrix(RowRange range, size_t width) : rows(range), cols(width), values(range.size() * width) {}

  std::span<double> operator[](size_t row) { return {&values[(row - rows.begin) * cols], cols}; }
  std::span<const double> operator[](size_t row) const {
    return {&values[(row - rows.begin) * cols], cols};
  }

  Matrix columns(RowRange wanted) const {
    Matrix part(rows, wanted.size());
    for (size_t row = rows.begin; row < rows.end; ++row)
      std::ranges::copy((*this)[row].subspan(wanted.begin, wanted.size()), part[row].begin());
    return part;
  }

  Matrix slice(RowRange wanted) const {
    Matrix part({wanted.begin, wanted.begin}, cols);
    part.rows = wanted;
    const auto first = values.begin() + static_cast<ptrdiff_t>((wanted.begin - rows.begin) * cols);
    part.values.assign(first, first + static_cast<ptrdiff_t>(wanted.size() * cols));
    return part;
  }

  // `next` holds the rows that follow these.
  void append(const Matrix& next) {
    rows.end = next.rows.end;
    cols = next.cols;
    values.insert(values.end(), next.values.begin(), next.values.end());
  }

  // Puts some rows of `other` below these values. The caller numbers the rows.
  void stack(const Matrix& other, RowRange wanted) {
    const double* first = other[wanted.begin].data();
    values.insert(values.end(), first, first + wanted.size() * cols);
  }

  RowRange rows;
  size_t cols = 0;
  std::vector<double> values;
};

}  // namespace lockstep
