#include "harness/products/library.hpp"

#include <cblas.h>

#include <memory>
#include <mutex>

#include "base/dense_math.hpp"
#include "harness/products/attention_blocks.hpp"
#include "harness/products/spot_check.hpp"
#include "harness/products/weight_rows.hpp"

namespace lockstep {
namespace {

using reference::CodedWeight;
using reference::Compute;
using reference::Sheet;

// The tiles are already spread over threads.
void keep_openblas_on_one_thread() {
  static std::once_flag once;
  std::call_once(once, openblas_set_num_threads, 1);
}

// Returns the largest of the values (or of their squares), and writes each one's share of it. A
// share that is not 0 is kept so large that no product of two underflows.
template <typename Value>
LOCKSTEP_FOR_EACH_CPU double to_shares(std::span<const Value> values, bool squares, float* shares) {
  constexpr float least_share = 1e-18F;
  const size_t count = values.size();
  Value largest = 0;
#pragma omp simd reduction(max : largest)
  for (size_t i = 0; i < count; ++i) {
    const Value size = std::abs(values[i]);
    largest = size > largest ? size : largest;
  }
  largest = std::max(largest, std::numeric_limits<Value>::min());
  const Value per_largest = 1 / largest;
  for (size_t i = 0; i < count; ++i) {
    const auto ratio = static_cast<float>(values[i] * per_largest);
    const float share = ratio * (squares ? ratio : 1);
    shares[i] = values[i] == 0 ? 0 : share < least_share ? least_share : share;
  }
  return static_cast<double>(largest) * (squares ? largest : 1);
}

template <typename From, typename To>
LOCKSTEP_FOR_EACH_CPU void convert(const From* values, size_t count, To* out) {
  for (size_t i = 0; i < count; ++i) out[i] = static_cast<To>(values[i]);
}

// Rows of values that are not negative, in f32 whatever their range.
struct RoughRows {
  RoughRows(RowRange range, size_t width)
      : rows(range),
        cols(width),
        shares(std::make_unique_for_overwrite<float[]>(range.size() * width)),
        scales(range.size()) {}

  template <typename Value>
  void set(size_t row, std::span<const Value> values, bool squares) {
    scales[row - rows.begin] = to_shares(values, squares, &shares[(row - rows.begin) * cols]);
  }

  std::span<const float> all() const { return {shares.get(), rows.size() * cols}; }

  RowRange rows;
  size_t cols;
  std::unique_ptr<float[]> shares;
  std::vector<double> scales;
};

void multiply_roughly(const RoughRows& x, const RoughRows& weights, Matrix& out) {
  const size_t outputs = weights.rows.size();
  const auto sums = std::make_unique_for_overwrite<float[]>(x.rows.size() * outputs);
  multiply_floats(x.all(), weights.all(), x.cols, sums.get());
  for (size_t row = 0; row < x.rows.size(); ++row) {
    double* own = &out[x.rows.begin + row][weights.rows.begin];
    for (size_t i = 0; i < outputs; ++i)
      own[i] = sums[row * outputs + i] * x.scales[row] * weights.scales[i];
  }
}

class QuickProducts : public LibraryProducts {
  void project_squares(const Matrix& x, const CodedWeight& weight, size_t threads,
                       Matrix& out) const override {
    const Compute compute{threads};
    RoughRows inputs(out.rows, x.cols);
    compute.for_each(out.rows, [&](size_t row) { inputs.set(row, x[row], false); });
    for_each_large_tile(compute, weight.rows, [&](RowRange outputs) {
      RoughRows squares(outputs, weight.cols);
      for_each_row(weight, outputs,
                   [&](size_t row, auto values) { squares.set(row, values, true); });
      multiply_roughly(inputs, squares, out);
    });
  }
};

class FloatProducts final : public QuickProducts {
  void project(const Matrix& x, const CodedWeight& weight, size_t threads,
               Matrix& out) const override {
    const Compute compute{threads};
    const size_t rows = out.rows.size();
    const auto inputs = std::make_unique_for_overwrite<float[]>(rows * x.cols);
    compute.for_each(out.rows, [&](size_t row) {
      convert(x[row].data(), x.cols, &inputs[(row - out.rows.begin) * x.cols]);
    });
    for_each_large_tile(compute, weight.rows, [&](RowRange outputs) {
      const size_t count = outputs.size();
      const auto weights = std::make_unique_for_overwrite<float[]>(count * x.cols);
      for_each_row(weight, outputs, [&](size_t row, auto values) {
        convert(values.data(), x.cols, &weights[(row - outputs.begin) * x.cols]);
      });
      const auto sums = std::make_unique_for_overwrite<float[]>(rows * count);
      multiply_floats({inputs.get(), rows * x.cols}, {weights.get(), count * x.cols}, x.cols,
                      sums.get());
      for (size_t row = 0; row < rows; ++row)
        convert(&sums[row * count], count, &out[out.rows.begin + row][outputs.begin]);
    });
  }
};

const QuickProducts quick_products;
const FloatProducts float_products;

void project_squares_in_f64(const Compute& compute, const Matrix& x, const CodedWeight& weight,
                            Matrix& out) {
  compute.for_each_tile(weight.rows, [&](RowRange outputs) {
    Matrix tile = weight.decode(outputs);
    for (double& value : tile.values) value *= value;
    compute.products->multiply(x, tile, out);
  });
}

// BLAS takes a matrix whose rows or columns lie together, and do not overlap.
Sheet as_blas_takes(Sheet sheet, std::vector<double>& memory) {
  if (sheet.cols == 1) sheet.col_stride = 1;
  if (sheet.rows == 1) sheet.row_stride = sheet.col_stride == 1 ? sheet.cols : 1;
  const bool suits = sheet.is_by_column() ? sheet.col_stride >= sheet.rows
                                          : sheet.col_stride == 1 && sheet.row_stride >= sheet.cols;
  if (suits && std::max(sheet.row_stride, sheet.col_stride) <= INT32_MAX) return sheet;
  return sheet.alike(memory, [&](size_t row, size_t col) { return sheet.at(row, col); });
}

struct RowOfSheet {
  const Sheet& sheet;
  size_t row;

  size_t size() const { return sheet.cols; }
  double operator[](size_t col) const { return sheet.at(row, col); }
};

const LibraryProducts* library_of(const Compute& compute) {
  return dynamic_cast<const LibraryProducts*>(compute.products);
}

}  // namespace

const LibraryProducts openblas_products;
const LibraryProducts& quick_openblas_products = quick_products;

const reference::Products* in_f32(const reference::Products* products) {
  return products == &quick_products ? &float_products : products;
}

void LibraryProducts::multiply(const Matrix& x, const Matrix& weights, Matrix& out) const {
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

void LibraryProducts::multiply_sheets(Sheet left, Sheet right, Sheet out) const {
  keep_openblas_on_one_thread();
  std::array<std::vector<double>, 3> memory;
  Sheet a = as_blas_takes(left, memory[0]);
  Sheet b = as_blas_takes(right, memory[1]);
  const Sheet sums = as_blas_takes(out, memory[2]);
  if (sums.is_by_column()) std::swap(a, b);
  const auto lead = [](const Sheet& sheet) {
    return static_cast<blasint>(sheet.is_by_column() ? sheet.col_stride : sheet.row_stride);
  };
  cblas_dgemm(CblasRowMajor, a.is_by_column() ? CblasTrans : CblasNoTrans,
              b.is_by_column() ? CblasNoTrans : CblasTrans, static_cast<blasint>(a.rows),
              static_cast<blasint>(b.rows), static_cast<blasint>(a.cols), 1, a.data, lead(a),
              b.data, lead(b), 0, sums.data, lead(sums));
  if (sums.data != out.data)
    out.for_each([&](size_t row, size_t col) { out.at(row, col) = sums.at(row, col); });
  spot_check(
      "OpenBLAS", {0, out.rows}, {0, out.cols},
      [&](size_t row) {
        return RowOfSheet{left, row};
      },
      [&](size_t col) {
        return RowOfSheet{right, col};
      },
      [&](size_t row, size_t col) { return out.at(row, col); });
}

std::optional<Matrix> LibraryProducts::score(const reference::AttentionShape& shape,
                                             const reference::Call& call) const {
  Matrix y(call.rows, shape.heads * call.timeline.longest());
  for_each_block(shape, call, [&](const AttentionBlock& block) {
    block.put_by_column(block.scores(block.queries(call.input(0)), block.keys(call.input(1))), y);
  });
  return y;
}

std::optional<Matrix> LibraryProducts::attend(const reference::AttentionShape& shape,
                                              const reference::Call& call) const {
  // Blocks multiply the values that a row does not see by 0, which would not hide a NaN.
  const auto is_finite = [](double value) { return std::isfinite(value); };
  if (!std::ranges::all_of(call.input(2).values, is_finite)) return std::nullopt;
  return attend_in_blocks(shape, call);
}

void LibraryProducts::project_squares(const Matrix& x, const CodedWeight& weight, size_t threads,
                                      Matrix& out) const {
  project_squares_in_f64({threads, this}, x, weight, out);
}

void multiply_floats(std::span<const float> x, std::span<const float> weights, size_t inputs,
                     float* out) {
  keep_openblas_on_one_thread();
  const size_t rows = x.size() / inputs;
  const size_t outputs = weights.size() / inputs;
  const auto width = static_cast<blasint>(inputs);
  cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, static_cast<blasint>(rows),
              static_cast<blasint>(outputs), width, 1, x.data(), width, weights.data(), width, 0,
              out, static_cast<blasint>(outputs));
  spot_check(
      "OpenBLAS", {0, rows}, {0, outputs},
      [&](size_t row) { return x.subspan(row * inputs, inputs); },
      [&](size_t output) { return weights.subspan(output * inputs, inputs); },
      [&](size_t row, size_t output) { return out[row * outputs + output]; });
}

void for_each_large_tile(const Compute& compute, size_t outputs,
                         const std::function<void(RowRange)>& task, size_t least_tiles) {
  constexpr size_t most_rows = 512;
  constexpr size_t vector = 16;
  const size_t tiles =
      std::max<size_t>(parts_of(outputs, most_rows * least_tiles), 1) * least_tiles;
  const size_t tile = std::max<size_t>(parts_of(outputs, tiles * vector), 3) * vector;
  compute.for_each({0, parts_of(outputs, tile)}, [&](size_t index) {
    task({index * tile, std::min((index + 1) * tile, outputs)});
  });
}

bool uses_library(const Compute& compute) { return library_of(compute) != nullptr; }

void project_squares(const Compute& compute, const Matrix& x, const CodedWeight& weight,
                     Matrix& out) {
  if (const LibraryProducts* library = library_of(compute))
    return library->project_squares(x, weight, compute.threads, out);
  project_squares_in_f64(compute, x, weight, out);
}

}  // namespace lockstep
