#include "reference/products.hpp"

#include <cblas.h>
#include <omp.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <mutex>

#include "reference/dense_math.hpp"
#include "reference/dequantize.hpp"
#include "reference/spot_check.hpp"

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

// The tiles are already spread over threads.
void keep_openblas_on_one_thread() {
  static std::once_flag once;
  std::call_once(once, openblas_set_num_threads, 1);
}

void multiply_openblas(const Matrix& x, const Matrix& weights, Matrix& out) {
  keep_openblas_on_one_thread();
  const auto inputs = static_cast<blasint>(x.cols);
  cblas_dgemm(CblasRowMajor, CblasNoTrans, CblasTrans, static_cast<blasint>(out.rows.size()),
              static_cast<blasint>(weights.rows.size()), inputs, 1, x[out.rows.begin].data(),
              inputs, weights.values.data(), inputs, 0, &out.values[weights.rows.begin],
              static_cast<blasint>(out.cols));
  spot_check(
      "OpenBLAS", out.rows, weights.rows, [&](size_t row) { return x[row]; },
      [&](size_t output) { return weights[output]; },
      [&](size_t row, size_t output) { return out[row][output]; });
}

// Returns the largest of the values (or of their squares), and writes each one's share of it. A
// share that is not 0 is kept so large that no product of two underflows.
LOCKSTEP_FOR_EACH_CPU double to_shares(std::span<const double> values, bool squares,
                                       float* shares) {
  constexpr double least_share = 1e-18;
  const size_t count = values.size();
  double largest = 0;
#pragma omp simd reduction(max : largest)
  for (size_t i = 0; i < count; ++i) {
    const double value = values[i] * (squares ? values[i] : 1);
    largest = value > largest ? value : largest;
  }
  const double per_largest = 1 / largest;
  for (size_t i = 0; i < count; ++i) {
    const double value = values[i] * (squares ? values[i] : 1);
    const double share = value * per_largest;
    shares[i] = static_cast<float>(value == 0 ? 0 : share < least_share ? least_share : share);
  }
  return largest;
}

// Rows of values that are not negative, in f32 whatever their range.
struct RoughRows {
  RoughRows(RowRange range, size_t width)
      : rows(range),
        cols(width),
        shares(std::make_unique_for_overwrite<float[]>(range.size() * width)),
        scales(range.size()) {}

  void set(size_t row, std::span<const double> values, bool squares) {
    scales[row - rows.begin] = to_shares(values, squares, &shares[(row - rows.begin) * cols]);
  }

  // Counting from the first of these rows.
  std::span<const float> shares_of(size_t index) const { return {&shares[index * cols], cols}; }

  RowRange rows;
  size_t cols;
  std::unique_ptr<float[]> shares;
  std::vector<double> scales;
};

void multiply_roughly(const RoughRows& x, const RoughRows& weights, Matrix& out) {
  keep_openblas_on_one_thread();
  const size_t outputs = weights.rows.size();
  const auto sums = std::make_unique_for_overwrite<float[]>(x.rows.size() * outputs);
  const auto inputs = static_cast<blasint>(x.cols);
  cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, static_cast<blasint>(x.rows.size()),
              static_cast<blasint>(outputs), inputs, 1, x.shares.get(), inputs,
              weights.shares.get(), inputs, 0, sums.get(), static_cast<blasint>(outputs));
  spot_check(
      "OpenBLAS", {0, x.rows.size()}, {0, outputs}, [&](size_t row) { return x.shares_of(row); },
      [&](size_t output) { return weights.shares_of(output); },
      [&](size_t row, size_t output) { return sums[row * outputs + output]; });
  for (size_t row = 0; row < x.rows.size(); ++row) {
    double* own = &out[x.rows.begin + row][weights.rows.begin];
    for (size_t i = 0; i < outputs; ++i)
      own[i] = sums[row * outputs + i] * x.scales[row] * weights.scales[i];
  }
}

// Larger tiles make OpenBLAS pack the inputs less often, and smaller ones share out better.
void for_each_tile(const Compute& compute, size_t outputs,
                   const std::function<void(RowRange)>& task) {
  const size_t tile_rows = outputs >= 1536 ? 192 : 96;
  compute.for_each({0, parts_of(outputs, tile_rows)}, [&](size_t index) {
    task({index * tile_rows, std::min((index + 1) * tile_rows, outputs)});
  });
}

void project_squares_roughly(const Compute& compute, const Matrix& x, const Weight& weight,
                             Matrix& out) {
  RoughRows inputs(out.rows, x.cols);
  compute.for_each(out.rows, [&](size_t row) { inputs.set(row, x[row], false); });
  for_each_tile(compute, weight.rows, [&](RowRange outputs) {
    RoughRows squares(outputs, weight.cols);
    for (size_t row = outputs.begin; row < outputs.end; ++row)
      squares.set(row, dequantize_row(weight, row), true);
    multiply_roughly(inputs, squares, out);
  });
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
  if (form == Weights::Squared && allows_rough_squares && products == &openblas_products)
    return project_squares_roughly(*this, x, weight, out);
  for_each_tile(*this, weight.rows, [&](RowRange outputs) {
    Matrix tile = dequantize(weight, outputs);
    if (form == Weights::Squared) {
      for (double& value : tile.values) value *= value;
    }
    products->multiply(x, tile, out);
  });
}

}  // namespace lockstep::reference
