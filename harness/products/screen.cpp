#include "harness/products/screen.hpp"

#include <atomic>
#include <cmath>
#include <memory>
#include <numeric>

#include "base/dense_math.hpp"
#include "harness/products/library.hpp"
#include "harness/products/weight_rows.hpp"

namespace lockstep {
namespace {

constexpr size_t share_of_columns = 8;  // one in this many is summed for the lower bound
// The product in f32 may itself be off by about the noise of an f32 engine.
constexpr double share_of_limit = 2.0 / 3;
constexpr size_t share_in_doubt = 16;  // past one value in this many, a full replay is quicker

using Floats = std::unique_ptr<float[]>;

Floats floats(size_t count) { return std::make_unique_for_overwrite<float[]>(count); }

// Returns the sum of their squares.
template <typename Value>
LOCKSTEP_FOR_EACH_CPU double narrow(const Value* values, size_t count, float* out) {
  Value squares = 0;
#pragma omp simd reduction(+ : squares)
  for (size_t i = 0; i < count; ++i) {
    out[i] = static_cast<float>(values[i]);
    squares += values[i] * values[i];
  }
  return squares;
}

// Returns the sum of these squares.
LOCKSTEP_FOR_EACH_CPU float square_some(const float* values, std::span<const size_t> columns,
                                        float* squares) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t i = 0; i < columns.size(); ++i) {
    squares[i] = values[columns[i]] * values[columns[i]];
    sum += squares[i];
  }
  return sum;
}

// One row's outputs within a tile.
struct Stretch {
  const float* sums;
  const float* summed_terms;
  const double* mean_squares;  // of each output's weights, in the columns that were not summed
  double other_squares;        // of the inputs in those columns
  const double* bias;
  const double* actual;
  double* y;
  double* terms;
  double* ratios;  // squared errors over the least that (terms + y²) can be
};

// Returns the sum of the ratios, which is NaN if any is.
LOCKSTEP_FOR_EACH_CPU double compare(const Stretch& stretch, size_t count, double& largest) {
  const auto [sums, summed, means, others, bias, actual, y, terms, ratios] = stretch;
  double total = 0;
  double most = 0;
  for (size_t i = 0; i < count; ++i) {
    y[i] = sums[i] + bias[i];
    terms[i] = summed[i] + others * means[i];
  }
  for (size_t i = 0; i < count; ++i) {
    const double error = actual[i] - y[i];
    const double least = summed[i] + y[i] * y[i];
    // Multiplying it by 0 turns an overflow into NaN.
    ratios[i] = (error == 0 ? 0 : error * error / least) + 0 * least;
  }
  const double* all = ratios;
#pragma omp simd reduction(+ : total) reduction(max : most)
  for (size_t i = 0; i < count; ++i) {
    const double ratio = all[i];
    total += ratio;
    most = ratio > most ? ratio : most;
  }
  largest = most;
  return total;
}

class Screen {
 public:
  Screen(const ScreenedProduct& product, const reference::Compute& compute, Matrix& y,
         Matrix& terms)
      : product_(product),
        y_(y),
        terms_(terms),
        inputs_(product.weight.cols),
        rows_(y.rows.size()),
        x_(floats(rows_ * inputs_)),
        other_squares_(rows_),
        row_totals_(rows_) {
    choose_columns();
    squares_ = floats(rows_ * summed_.size());
    compute.for_each({0, rows_}, [&](size_t row) {
      narrow(product.x[y.rows.begin + row].data(), inputs_, &x_[row * inputs_]);
      const auto squares = product.squares[y.rows.begin + row];
      double others = std::reduce(squares.begin(), squares.end());
      for (size_t i = 0; i < summed_.size(); ++i) {
        squares_[row * summed_.size() + i] = static_cast<float>(squares[summed_[i]]);
        others -= squares[summed_[i]];
      }
      other_squares_[row] = std::max(others, 0.0);
    });
  }

  void look_at(RowRange outputs) {
    if (has_failed_) return;
    const size_t count = outputs.size();
    const Floats weights = floats(count * inputs_);
    const Floats squares = floats(count * summed_.size());
    const std::vector<double> mean_squares = decode(outputs, weights.get(), squares.get());
    const Floats sums = floats(rows_ * count);
    const Floats summed_terms = floats(rows_ * count);
    multiply_floats({x_.get(), rows_ * inputs_}, {weights.get(), count * inputs_}, inputs_,
                    sums.get());
    multiply_floats({squares_.get(), rows_ * summed_.size()},
                    {squares.get(), count * summed_.size()}, summed_.size(), summed_terms.get());

    const double clear = std::pow(share_of_limit * product_.limit * product_.relative, 2);
    std::vector<double> ratios(count);
    std::vector<double> totals(rows_);
    std::vector<std::vector<size_t>> in_doubt(count);  // rows, by output
    size_t doubts = 0;
    for (size_t row = 0; row < rows_; ++row) {
      const size_t own = y_.rows.begin + row;
      double largest = 0;
      totals[row] = compare(
          {&sums[row * count], &summed_terms[row * count], mean_squares.data(), other_squares_[row],
           &product_.bias[outputs.begin], &product_.actual[own][outputs.begin],
           &y_[own][outputs.begin], &terms_[own][outputs.begin], ratios.data()},
          count, largest);
      if (largest <= clear && totals[row] >= 0) continue;
      totals[row] = 0;
      for (size_t i = 0; i < count; ++i) {
        if (ratios[i] <= clear) {
          totals[row] += ratios[i];
        } else {
          in_doubt[i].push_back(row);
          ++doubts;
        }
      }
    }
    if (doubts > std::max(count, rows_ * count / share_in_doubt)) has_failed_ = true;
    for (size_t i = 0; i < count && !has_failed_; ++i)
      settle(outputs.begin + i, in_doubt[i], totals);
    const std::lock_guard lock(adding_);
    for (size_t row = 0; row < rows_; ++row) row_totals_[row] += totals[row];
  }

  bool passes() const {
    const double most =
        std::pow(product_.rms_limit * product_.relative, 2) * static_cast<double>(y_.cols);
    return !has_failed_ &&
           std::ranges::all_of(row_totals_, [&](double total) { return total <= most; });
  }

 private:
  // Those with the largest inputs. In a trained model a few of them hold much of the sum.
  void choose_columns() {
    std::vector<double> sizes(inputs_);
    for (size_t row = y_.rows.begin; row < y_.rows.end; ++row) {
      const double* squares = product_.squares[row].data();
      for (size_t i = 0; i < inputs_; ++i) sizes[i] += squares[i];
    }
    if (!std::isfinite(std::reduce(sizes.begin(), sizes.end()))) {
      has_failed_ = true;
      sizes.assign(inputs_, 0);
    }
    summed_.resize(inputs_);
    std::iota(summed_.begin(), summed_.end(), 0);
    std::ranges::stable_sort(summed_, std::greater(), [&](size_t i) { return sizes[i]; });
    summed_.resize(inputs_ / share_of_columns);
    std::ranges::sort(summed_);
  }

  std::vector<double> decode(RowRange outputs, float* weights, float* squares) const {
    std::vector<double> mean_squares;
    for_each_row(product_.weight, outputs, [&](size_t, auto values) {
      const double all = narrow(values.data(), inputs_, weights);
      const double summed = square_some(weights, summed_, squares);
      mean_squares.push_back(std::max(all - summed, 0.0) /
                             static_cast<double>(inputs_ - summed_.size()));
      weights += inputs_;
      squares += summed_.size();
    });
    return mean_squares;
  }

  // In f64, and with every term.
  void settle(size_t output, std::span<const size_t> rows, std::span<double> totals) {
    if (rows.empty()) return;
    const std::vector<double> w = product_.weight.row(output);
    for (const size_t row : rows) {
      const size_t own = y_.rows.begin + row;
      const double* x = product_.x[own].data();
      const double* squares = product_.squares[own].data();
      double y = product_.bias[output];
      double terms = 0;
#pragma omp simd reduction(+ : y, terms)
      for (size_t i = 0; i < inputs_; ++i) {
        y += x[i] * w[i];
        terms += squares[i] * w[i] * w[i];
      }
      y_[own][output] = y;
      terms_[own][output] = terms;
      const double error = product_.actual[own][output] - y;
      const double ratio = error == 0 ? 0 : error * error / (terms + y * y);
      if (!(ratio <= std::pow(product_.limit * product_.relative, 2))) has_failed_ = true;
      totals[row] += ratio;
    }
  }

  const ScreenedProduct& product_;
  Matrix& y_;
  Matrix& terms_;
  size_t inputs_;
  size_t rows_;
  std::vector<size_t> summed_;  // columns
  Floats x_;
  Floats squares_;  // in those columns
  std::vector<double> other_squares_;
  std::atomic<bool> has_failed_ = false;
  std::mutex adding_;
  std::vector<double> row_totals_;
};

}  // namespace

bool is_worth_screening(const reference::Compute& compute, const reference::CodedWeight& weight) {
  // With fewer inputs, the columns that are summed say too little of the rest.
  constexpr size_t least_inputs = 512;
  return compute.products == &quick_openblas_products && weight.cols >= least_inputs;
}

bool screen(const ScreenedProduct& product, size_t threads, Matrix& y, Matrix& terms) {
  const reference::Compute compute{threads};
  Screen screen(product, compute, y, terms);
  for_each_large_tile(
      compute, product.weight.rows, [&](RowRange outputs) { screen.look_at(outputs); },
      2 * threads);
  return screen.passes();
}

}  // namespace lockstep
