#include "reference/ops/products.hpp"

#include <omp.h>

#include <atomic>
#include <exception>

namespace lockstep::reference {

const Products scalar_products;

void Products::multiply(const Matrix& x, const Matrix& weights, Matrix& out) const {
  for (size_t row = out.rows.begin; row < out.rows.end; ++row) {
    for (size_t output = weights.rows.begin; output < weights.rows.end; ++output) {
      double sum = 0;
      for (size_t i = 0; i < x.cols; ++i) sum += x[row][i] * weights[output][i];
      out[row][output] = sum;
    }
  }
}

void Products::multiply_sheets(Sheet left, Sheet right, Sheet out) const {
  out.for_each([&](size_t row, size_t col) {
    double sum = 0;
    for (size_t i = 0; i < left.cols; ++i) sum += left.at(row, i) * right.at(col, i);
    out.at(row, col) = sum;
  });
}

void Products::project(const Matrix& x, const CodedWeight& weight, size_t threads,
                       Matrix& out) const {
  Compute{threads}.for_each_tile(weight.rows,
                                 [&](RowRange tile) { multiply(x, weight.decode(tile), out); });
}

void Compute::for_each(RowRange range, const std::function<void(size_t)>& task) const {
  if (threads == 1 || range.size() <= 1 || omp_in_parallel() != 0) {
    for (size_t index = range.begin; index < range.end; ++index) task(index);
    return;
  }
  // An exception may not leave a parallel loop. The first in order is kept, as on one thread.
  std::exception_ptr failure;
  std::atomic<size_t> failed = range.end;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (size_t index = range.begin; index < range.end; ++index) {
    try {
      if (index < failed) task(index);
    } catch (...) {
#pragma omp critical
      if (index < failed) {
        failed = index;
        failure = std::current_exception();
      }
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void Compute::for_each_tile(size_t rows, const std::function<void(RowRange)>& task) const {
  // Larger tiles make a library pack the inputs less often, and smaller ones share out better.
  const size_t tile_rows = rows >= 1536 ? 192 : 96;
  for_each({0, parts_of(rows, tile_rows)}, [&](size_t index) {
    task({index * tile_rows, std::min((index + 1) * tile_rows, rows)});
  });
}

}  // namespace lockstep::reference
