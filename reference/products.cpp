#include "reference/products.hpp"

#include <cblas.h>
#include <omp.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>

#include "reference/dequantize.hpp"

namespace lockstep::reference {
namespace {

void multiply_scalar(const Matrix& x, const Matrix& weights, Matrix& out) {
  for (size_t row = out.rows.begin; row < out.rows.end; ++row) {
    for (size_t output = weights.rows.begin; output < weights.rows.end; ++output) {
      double sum = 0;
      for (size_t i = 0; i < x.cols; ++i) sum += x[row][i] * weights[output][i];
      out[row][output] = sum;
    }
  }
}

void multiply_openblas(const Matrix& x, const Matrix& weights, Matrix& out) {
  // The tiles are already spread over threads.
  static std::once_flag once;
  std::call_once(once, openblas_set_num_threads, 1);
  const auto inputs = static_cast<blasint>(x.cols);
  cblas_dgemm(CblasRowMajor, CblasNoTrans, CblasTrans, static_cast<blasint>(out.rows.size()),
              static_cast<blasint>(weights.rows.size()), inputs, 1, x[out.rows.begin].data(),
              inputs, weights.values.data(), inputs, 0, &out.values[weights.rows.begin],
              static_cast<blasint>(out.cols));
}

}  // namespace

const Products scalar_products{"scalar", multiply_scalar};
const Products openblas_products{"openblas", multiply_openblas};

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

void Compute::project(const Matrix& x, const Weight& weight, Weights form, Matrix& out) const {
  if (products->project != nullptr) return products->project(x, weight, form, threads, out);
  constexpr size_t tile_rows = 96;
  for_each({0, parts_of(weight.rows, tile_rows)}, [&](size_t index) {
    const size_t first = index * tile_rows;
    Matrix tile = dequantize(weight, {first, std::min(first + tile_rows, weight.rows)});
    if (form == Weights::Squared) {
      for (double& value : tile.values) value *= value;
    }
    products->multiply(x, tile, out);
  });
}

}  // namespace lockstep::reference
