// The noise of a formula: that of its steps, and what noisy runs and other choices add to it.

#include "harness/numerics/step_noise.hpp"
#include "reference/codecs/small_floats.hpp"

namespace lockstep::noise {
namespace {

using namespace reference;

// The values along the last axis of the result.
size_t lane_of(const Formula& op) { return op.bound.program->tile_axis.value().lane; }

// The values, and then their noise.
std::vector<Matrix> with_noise(const Formula& op, const Subject& subject) {
  const Program& program = *op.bound.program;
  const Variances variances(program, subject);
  const double u = variances.roundoff_of(program.buffers[0].dtype).relative;
  std::vector<Matrix> planes = op.run(subject.call, variances);
  subject.call.compute.for_each(subject.call.rows, [&](size_t row) {
    const double* y = planes[0][row].data();
    double* noise = planes[1][row].data();
    // What is only moved, or happens to be exact, may still be made in another way.
    for (size_t i = 0, cols = planes[0].cols; i < cols; ++i)
      noise[i] = std::sqrt(std::max(noise[i], std::abs(y[i]) < HUGE_VAL ? square(u * y[i]) : 0));
  });
  if (OtherChoices::can_differ(program))
    OtherChoices::allow_for(op.run(subject.call, OtherChoices(program, subject))[0], planes[0],
                            lane_of(op), planes[1]);
  return planes;
}

// A formula may mean an infinity, as a mask does, or give a value that its type cannot hold.
void excuse_infinities(Dtype dtype, const Subject& subject, const Matrix& actual, Matrix& noise) {
  const SmallFloat* type =
      dtype == Dtype::OfEngine ? subject.numerics.narrow_type() : small_float_of(dtype);
  const double largest = type != nullptr ? type->largest : std::numeric_limits<float>::max();
  for (size_t row = noise.rows.begin; row < noise.rows.end; ++row) {
    const auto values = actual[row];
    for (size_t i = 0; i < values.size(); ++i) {
      if (std::isinf(values[i]) && subject.y[row][i] * std::copysign(1.0, values[i]) >= largest)
        noise[row][i] = not_judged;
    }
  }
}

// Above 1 if a value of the row fails, or their RMS does.
double ratio_of(size_t row, const Matrix& exact, const Matrix& actual, const Matrix& noise) {
  double largest = 0;
  double squares = 0;
  for (size_t i = 0; i < exact.cols; ++i) {
    const double error = actual[row][i] - exact[row][i];
    if (error == 0 || noise[row][i] == not_judged) continue;
    const double squared = square(error / noise[row][i]);
    largest = std::max(largest, squared);
    squares += squared;
  }
  return std::max(std::sqrt(largest) / noise_limit,
                  std::sqrt(squares / static_cast<double>(exact.cols)) / row_rms_limit);
}

// One rounded value may be used many times, as a scan's decay is, and its errors then add up faster
// than independent ones. Noisy runs show that. A few of them say little about one value, so a lane
// is widened by its mean, and a value by itself only if it stands far out.
void widen_by_noisy_runs(const Formula& op, const Subject& subject, RowRange rows, Matrix& noise) {
  constexpr size_t runs = 8;
  constexpr double far_out = 4;
  Call call = subject.call;
  call.rows = rows;
  const Matrix exact = subject.y.slice(rows);
  std::vector<double> measured(exact.values.size());
  for (size_t run = 0; run < runs; ++run) {
    const Matrix noisy = std::move(op.run(call, NoisyRun(*op.bound.program, subject, run))[0]);
    for (size_t i = 0; i < measured.size(); ++i) {
      if (const double moved = noisy.values[i] - exact.values[i]; std::isfinite(moved))
        measured[i] += square(moved) * NoisyRun::to_noise / runs;
    }
  }
  double* own = noise[rows.begin].data();
  for (size_t first = 0, lane = lane_of(op); first < measured.size(); first += lane) {
    double growth = 0;
    for (size_t i = first; i < first + lane; ++i)
      growth += own[i] > 0 ? measured[i] / square(own[i]) / static_cast<double>(lane) : 0;
    for (size_t i = first; i < first + lane; ++i) {
      if (own[i] == not_judged) continue;
      const double variance = square(own[i]) * std::max(1.0, growth);
      own[i] = std::sqrt(measured[i] > far_out * variance ? measured[i] : variance);
    }
  }
}

}  // namespace

void predict(const Formula& op, const Subject& subject, Matrix& noise) {
  noise = std::move(with_noise(op, subject)[1]);
}

bool predict_if_right(const Formula& op, const Subject& subject, const Matrix& actual, Matrix& y,
                      Matrix& noise) {
  std::vector<Matrix> planes = with_noise(op, subject);
  y = std::move(planes[0]);
  noise = std::move(planes[1]);
  const Dtype dtype = op.bound.program->buffers[0].dtype;
  excuse_infinities(dtype, subject, actual, noise);
  if (dtype == Dtype::Integer) return true;

  std::vector<double> ratios(y.rows.size());
  subject.call.compute.for_each(
      y.rows, [&](size_t row) { ratios[row - y.rows.begin] = ratio_of(row, y, actual, noise); });
  const auto worst = std::ranges::max_element(ratios);
  if (!(*worst > 1)) return true;
  // If they do not excuse the worst row, the others do not matter.
  const size_t row = y.rows.begin + static_cast<size_t>(worst - ratios.begin());
  Matrix of_worst = noise.slice({row, row + 1});
  widen_by_noisy_runs(op, subject, of_worst.rows, of_worst);
  if (ratio_of(row, y, actual, of_worst) > std::max(1.0, *worst / 2)) return true;
  widen_by_noisy_runs(op, subject, y.rows, noise);
  return true;
}

}  // namespace lockstep::noise
