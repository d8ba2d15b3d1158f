#include "base/dense_math.hpp"
#include "harness/numerics/op_noise.hpp"
#include "reference/codecs/scaled_levels.hpp"

// The noise of ops that work on one row at a time, without a matrix.
namespace lockstep::noise {
namespace {

using namespace reference;

template <typename Formula>
void for_each_element(const Subject& subject, Matrix& noise, const Formula& formula) {
  subject.call.compute.for_each(noise.rows, [&](size_t row) {
    for (size_t i = 0; i < noise.cols; ++i) noise[row][i] = formula(row, i);
  });
}

// The share of a sum of squares in terms so small that a running f32 sum may drop them.
double swamped_share(std::span<const double> x) {
  double total = 0;
  for (const double value : x) total += square(value);
  double small = 0;
  for (const double value : x) small += square(value) < 4 * e * total ? square(value) : 0;
  return small == 0 ? 0 : small / total;
}

// A look-up table takes the gate as an f16 and holds f16 results.
double table_error(Activation kind, double gate) {
  const double looked_up = activate(kind, round_to(Precision::F16, static_cast<float>(gate)));
  return combined(looked_up - activate(kind, gate), f16_roundoff * looked_up, f16_underflow);
}

LOCKSTEP_FOR_EACH_CPU void noise_of_gating(const double* gate, const double* up, const double* y,
                                           double of_product, double u, double t,
                                           std::span<double> noise) {
  for (size_t i = 0; i < noise.size(); ++i) {
    const double size = std::abs(gate[i]);
    noise[i] = combined(of_product * size * up[i], u * y[i], e * (2 + size) * y[i],
                        t * up[i] * (1 + size));
  }
}

// Adds what follows from how a table's entry is made, as for a product's weights.
void add_makeup_of_entry(const CodedWeight& table, size_t id, double scale, double u,
                         std::span<double> noise) {
  if (id >= table.rows) return;
  const size_t row = table.place().begin + id;
  const auto add = [&](std::span<const double> sizes, double factor) {
    for (size_t i = 0; i < sizes.size(); ++i)
      noise[i] = combined(noise[i], scale * factor * sizes[i]);
  };
  const Makeup& makeup = table.makeup;
  if (makeup.ties) add(makeup.ties->row(row), 0.5);
  if (makeup.scaled)
    add(makeup.scaled->spread_over(makeup.scaled->offsets, {row, row + 1}).values, u);
  if (!makeup.update) return;
  add(makeup.update->base.row(row), u);
  const std::vector<double> shares = makeup.update->up.row(row);
  for (size_t r = 0; r < shares.size(); ++r) add(makeup.update->down.row(r), u * shares[r]);
}

}  // namespace

void predict(const Lookup& op, const Subject& subject, Matrix& noise) {
  for_each_element(subject, noise, [&](size_t row, size_t i) {
    return combined(subject.u * subject.y[row][i], subject.underflow_of(subject.y[row][i]));
  });
  const Matrix& ids = subject.call.input(0);
  subject.call.compute.for_each(noise.rows, [&](size_t row) {
    for (size_t slot = 0; slot < ids.cols; ++slot) {
      add_makeup_of_entry(op.table, place_of(ids[row][slot], op.table.rows), 1, subject.u,
                          noise[row].subspan(slot * op.table.cols));
    }
  });
}

void predict(const Embed& op, const Subject& subject, Matrix& noise) {
  for_each_element(subject, noise, [&](size_t row, size_t i) {
    return combined(subject.u * subject.y[row][i],
                    op.scale * subject.underflow_of(subject.y[row][i] / op.scale));
  });
  subject.call.compute.for_each(noise.rows, [&](size_t row) {
    add_makeup_of_entry(op.table, static_cast<size_t>(subject.call.timeline[row].token), op.scale,
                        subject.u, noise[row]);
  });
}

void predict(const RmsNorm& op, const Subject& subject, Matrix& noise) {
  const std::vector<double> gain = op.gains();
  const size_t width = gain.size();
  subject.call.compute.for_each(subject.y.rows, [&](size_t row) {
    for (size_t start = 0; start < subject.y.cols; start += width) {
      const double lost = swamped_share(subject.call.input(0)[row].subspan(start, width));
      const double relative = combined(subject.u, 2 * e, e * std::sqrt(width) / 4, lost / 4);
      for (size_t i = 0; i < width; ++i) {
        const double y = subject.y[row][start + i];
        const double of_gain = gain[i] == 0 ? 0 : y * subject.underflow_of(gain[i]) / gain[i];
        noise[row][start + i] = combined(relative * y, subject.t * gain[i], of_gain);
      }
    }
  });
}

void predict(const Rope& op, const Subject& subject, Matrix& noise) {
  subject.call.compute.for_each(subject.y.rows, [&](size_t row) {
    const auto y = subject.y[row];
    for (size_t i = 0; i < y.size(); ++i) noise[row][i] = subject.u * std::abs(y[i]);
    for (size_t pair = 0; pair < op.frequencies.size(); ++pair) {
      // An f32 frequency that comes from a recurrence is off by one rounding for each pair.
      const double angle = subject.call.timeline[row].position * op.frequencies[pair];
      const double relative =
          combined(subject.u, subject.rounding.term_roundoff, op.magnitude == 1 ? 0 : e,
                   e * angle * static_cast<double>(1 + pair));
      const auto [a, b] = op.columns(pair);
      for (size_t head = 0; head < y.size(); head += op.head_dim) {
        noise[row][head + a] = noise[row][head + b] = relative * combined(y[head + a], y[head + b]);
      }
    }
  });
}

void predict(const Add& /*op*/, const Subject& subject, Matrix& noise) {
  for_each_element(subject, noise, [&](size_t row, size_t i) {
    return subject.u * combined(subject.call.input(0)[row][i], subject.call.input(1)[row][i]);
  });
}

void predict(const GatedActivation& op, const Subject& subject, Matrix& noise) {
  const bool has_table = subject.numerics.f16_activation_table ||
                         (subject.rounding.f16_gelu_table && op.kind != Activation::Silu);
  // GELU computes 1 + erf or 1 + tanh, and SiLU may too. That cancels at negative inputs.
  const double of_cancelling = (op.kind == Activation::Silu ? 1 : 4) * e;
  const bool is_stepwise = subject.numerics.stepwise_activation && op.kind != Activation::Silu;
  const double of_product = combined(of_cancelling, is_stepwise ? subject.u / 2 : 0);
  subject.call.compute.for_each(noise.rows, [&](size_t row) {
    const auto gate = subject.call.input(0)[row];
    const auto up = subject.call.input(1)[row];
    noise_of_gating(gate.data(), up.data(), subject.y[row].data(), of_product, subject.u, subject.t,
                    noise[row]);
    for (size_t i = 0; has_table && i < noise.cols; ++i)
      noise[row][i] = combined(noise[row][i], up[i] * table_error(op.kind, gate[i]));
  });
}

}  // namespace lockstep::noise
