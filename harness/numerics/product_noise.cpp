#include <numeric>

#include "harness/numerics/op_noise.hpp"
#include "harness/products/library.hpp"
#include "harness/support/dense_math.hpp"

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

}  // namespace

void predict(const Linear& op, const Subject& subject, Matrix& noise) {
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
  project_squares(subject.call.compute, squares, op.weight, noise);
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
