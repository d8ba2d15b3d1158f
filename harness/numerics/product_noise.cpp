#include <numeric>

#include "base/dense_math.hpp"
#include "harness/numerics/op_noise.hpp"
#include "harness/products/library.hpp"
#include "harness/products/screen.hpp"
#include "reference/codecs/scaled_levels.hpp"
#include "reference/codecs/scheme_rounding.hpp"

namespace lockstep::noise {
namespace {

using namespace reference;

LOCKSTEP_FOR_EACH_CPU void from_squared_terms(std::span<double> terms, const double* bias,
                                              const double* y, double relative, double cap,
                                              double u) {
  for (size_t i = 0; i < terms.size(); ++i)
    terms[i] = std::sqrt(product_variance(terms[i] + square(bias[i]), y[i], relative, cap, u));
}

// Adds to a product's squared terms, which are later multiplied by the square of `relative`.
void add_underflow_of_weights(const CodedWeight& weight, const Matrix& squared_inputs,
                              double relative, const Subject& subject, Matrix& noise) {
  const std::optional<Weight> stored = weight.as_tensor();
  if (stored && stored->type == WeightType::F16 && !subject.numerics.flush_to_zero) return;
  // Rounding moves a tiny weight by at most f16_underflow, so that bound serves for all of them.
  // Flushing loses the whole weight, so then each one is measured.
  std::vector<double> mean_squares(weight.rows, square(f16_underflow));
  subject.call.compute.for_each({0, subject.numerics.flush_to_zero ? weight.rows : 0},
                                [&](size_t output) {
                                  double sum = 0;
                                  for (const double value : weight.row(output))
                                    sum += square(subject.underflow_of(value));
                                  mean_squares[output] = sum / static_cast<double>(weight.cols);
                                });
  subject.call.compute.for_each(subject.y.rows, [&](size_t row) {
    const double inputs =
        std::reduce(squared_inputs[row].begin(), squared_inputs[row].end()) / square(relative);
    for (size_t i = 0; i < subject.y.cols; ++i) noise[row][i] += inputs * mean_squares[i];
  });
}

void add_to(Matrix& sum, const Matrix& more, double factor) {
  for (size_t i = 0; i < sum.values.size(); ++i) sum.values[i] += factor * more.values[i];
}

Matrix squares_of(Matrix values) {
  for (double& value : values.values) value *= value;
  return values;
}

// An adapter that is not merged has two more products, whose results are rounded before they are
// added. They take the input before it is quantised.
void add_terms_of_adapter(const CodedWeight& weight, Matrix squared_inputs, double relative,
                          const Subject& subject, Matrix& terms) {
  const Compute& compute = subject.call.compute;
  const LowRank& update = *weight.makeup.update;
  const CodedWeight up = update.up.part(weight.place());
  if (const auto& scheme = subject.rounding.schemes[0]) {
    Matrix inputs = subject.call.input(0);
    Matrix steps(inputs.rows, inputs.cols);
    round_by(scheme->as_noise(), inputs.rows, inputs, steps);
    add_to(squared_inputs, squares_of(steps.slice(terms.rows)), 1 / square(2 * relative));
  }
  Matrix between(terms.rows, up.cols);
  Matrix its_terms(terms.rows, up.cols);
  Matrix more(terms.rows, terms.cols);
  compute.products->project(subject.call.input(0), update.down, compute.threads, between);
  compute.products->project(between, up, compute.threads, more);
  add_to(terms, squares_of(more), 1);
  project_squares(compute, squared_inputs, update.down, its_terms);
  add_to(its_terms, squares_of(between), 1);
  project_squares(compute, its_terms, up, more);
  add_to(terms, more, 1);
}

// Adds to a product's squared terms what follows from how its weights are made.
void add_terms_of_makeup(const CodedWeight& weight, const Matrix& squared_inputs, double relative,
                         const Subject& subject, Matrix& terms) {
  const auto add_terms_of = [&](const CodedWeight& whole, double factor) {
    Matrix more(terms.rows, terms.cols);
    project_squares(subject.call.compute, squared_inputs, whole.part(weight.place()), more);
    add_to(terms, more, factor);
  };
  const Makeup& makeup = weight.makeup;
  if (makeup.ties) add_terms_of(*makeup.ties, 1 / square(2 * relative));
  // Scale times level is rounded before an offset cancels most of it.
  if (const auto& scaled = makeup.scaled; scaled && !scaled->offsets.empty()) {
    add_terms_of(
        computed(scaled->levels.rows, weight.cols,
                 [&](RowRange rows) { return scaled->spread_over(scaled->offsets, rows); }),
        1);
  }
  if (makeup.update) add_terms_of_adapter(weight, squared_inputs, relative, subject, terms);
}

// Adds to a product's squared terms what the errors of BlockSums do. An offset is about as large as
// the largest weight in its block.
void add_terms_of_offsets(const CodedWeight& weight, double relative, const Subject& subject,
                          Matrix& terms) {
  const size_t size = subject.rounding.input == Grid::Int8By64 ? 64 : 32;
  const auto largest_in = [](std::span<const double> block) {
    return std::abs(std::ranges::max(block, {}, square));
  };
  const auto variance_of_sum = [&](std::span<const double> x) {
    if (subject.rounding.block_sums == BlockSums::OfUnrounded)
      return static_cast<double>(size) * square(largest_in(x) / 127 / 2);
    const double roundoff = subject.rounding.block_sums == BlockSums::InF16 ? f16_roundoff : 0;
    return square(combined(roundoff, relative)) *
           (square(std::reduce(x.begin(), x.end())) +
            std::inner_product(x.begin(), x.end(), x.begin(), 0.0));
  };
  const auto by_block = [&](const Matrix& values, RowRange rows, const auto& measure) {
    Matrix blocks(rows, values.cols / size);
    for (size_t row = rows.begin; row < rows.end; ++row) {
      for (size_t i = 0; i < blocks.cols; ++i)
        blocks[row][i] = measure(values[row].subspan(i * size, size));
    }
    return blocks;
  };
  if (weight.cols < size) return;
  const CodedWeight offsets = computed(weight.rows, weight.cols / size, [&](RowRange rows) {
    return by_block(weight.decode(rows), rows, largest_in);
  });
  Matrix more(terms.rows, terms.cols);
  project_squares(subject.call.compute,
                  by_block(subject.call.input(0), terms.rows, variance_of_sum), offsets, more);
  add_to(terms, more, 1 / square(relative));
}

// Of each term of a product's sum.
double relative_noise(size_t inputs, const Subject& subject) {
  const auto width = static_cast<double>(inputs);
  const double summing =
      e * (std::sqrt(width) + (subject.numerics.truncating_accumulator ? width / 16 : 0));
  const double parts =
      std::max(1.0, std::min(static_cast<double>(subject.numerics.split_k), width) / 2);
  return combined(product_roundoff(subject.numerics), summing, subject.rounding.term_roundoff) *
         std::sqrt(parts);
}

Matrix squared_inputs(const Linear& op, const Subject& subject) {
  const double relative = relative_noise(op.weight.cols, subject);
  const Matrix* ties = subject.ties_of(0);
  Matrix squares(subject.y.rows, op.weight.cols);
  subject.call.compute.for_each(subject.y.rows, [&](size_t row) {
    std::ranges::transform(subject.call.input(0)[row], squares[row].begin(), square);
    // An engine rounds a tie as replay does, or a whole step the other way. Counting half a step
    // as noise keeps both well within the limit.
    for (size_t i = 0; ties != nullptr && i < squares.cols; ++i)
      squares[row][i] += square((*ties)[row][i] / 2 / relative);
    for (size_t i = 0; subject.numerics.precision == Precision::F16 && i < squares.cols; ++i)
      squares[row][i] += square(subject.underflow_of(subject.call.input(0)[row][i]) / relative);
  });
  return squares;
}

// `noise` starts as the product of the squares of inputs and weights.
void finish_noise(const Linear& op, const Matrix& squares, const Subject& subject, Matrix& noise) {
  const double relative = relative_noise(op.weight.cols, subject);
  add_terms_of_makeup(op.weight, squares, relative, subject, noise);
  if (subject.rounding.block_sums != BlockSums::Exact)
    add_terms_of_offsets(op.weight, relative, subject, noise);
  if (subject.numerics.precision == Precision::F16)
    add_underflow_of_weights(op.weight, squares, relative, subject, noise);
  const std::vector<double> bias = op.biases();
  subject.call.compute.for_each(subject.y.rows, [&](size_t row) {
    // The terms are of the sum before it is scaled, which rounds once more.
    for (size_t i = 0; op.scale != 1 && i < noise.cols; ++i)
      noise[row][i] =
          square(op.scale) * (noise[row][i] + square(bias[i])) + square(subject.y[row][i]);
    from_squared_terms(noise[row], bias.data(), subject.y[row].data(), relative, op.cap, subject.u);
  });
}

}  // namespace

void predict(const Linear& op, const Subject& subject, Matrix& noise) {
  const Matrix squares = squared_inputs(op, subject);
  project_squares(subject.call.compute, squares, op.weight, noise);
  finish_noise(op, squares, subject, noise);
}

bool predict_if_right(const Linear& op, const Subject& subject, const Matrix& actual, Matrix& y,
                      Matrix& noise) {
  if (op.cap != 0 || op.scale != 1 || !is_worth_screening(subject.call.compute, op.weight))
    return false;
  y = Matrix(subject.call.rows, op.weight.rows);
  noise = Matrix(y.rows, y.cols);
  const Matrix squares = squared_inputs(op, subject);
  if (!screen({subject.call.input(0), squares, op.weight, op.biases(), actual,
               relative_noise(op.weight.cols, subject), noise_limit, row_rms_limit},
              subject.call.compute.threads, y, noise))
    return false;
  finish_noise(op, squares, subject, noise);
  return true;
}

void predict(const IndexedLinear& op, const Subject& subject, Matrix& noise) {
  // Only the size of an input counts here, so a tie can be folded into it.
  Matrix sizes = subject.call.input(0).slice(subject.y.rows);
  const double relative = relative_noise(op.matrices.cols, subject);
  for (size_t row = sizes.rows.begin; subject.ties_of(0) != nullptr && row < sizes.rows.end;
       ++row) {
    for (size_t i = 0; i < sizes.cols; ++i)
      sizes[row][i] = combined(sizes[row][i], (*subject.ties_of(0))[row][i] / 2 / relative);
  }
  Call of_sizes = subject.call;
  of_sizes.inputs[0] = &sizes;
  noise = op.by_matrix(of_sizes, [&](const Matrix& x, const CodedWeight& weight, Matrix& out) {
    const Call call{subject.call.timeline, x.rows, {&x}, subject.call.compute};
    const Matrix zeros(out.rows, out.cols);
    predict(Linear{weight}, {call, zeros, subject.numerics, subject.rounding, {}}, out);
  });
  // The result's own rounding, which the zeros left out.
  for (size_t i = 0; i < noise.values.size(); ++i)
    noise.values[i] = combined(noise.values[i], relative * subject.y.values[i]);
}

}  // namespace lockstep::noise
