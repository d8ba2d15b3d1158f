// The noise of programs, from that of their primitives.

#include <bit>
#include <utility>

#include "base/dense_math.hpp"
#include "base/random.hpp"
#include "harness/numerics/ensemble.hpp"
#include "harness/numerics/noise.hpp"
#include "harness/numerics/op_noise.hpp"

namespace lockstep::noise {
namespace {

using namespace reference;

// Past this size a value stands for "masked", and has no error that matters.
constexpr double largest_meant = 1e30;

bool is_in_gelu(std::string_view primitive) {
  return primitive.starts_with("gelu") || primitive == "tanh" || primitive == "erf";
}

struct Roundoff {
  double relative = 0;
  double least = 0;

  double variance_of(double value) const {
    const double variance = square(relative * value) + (value == 0 ? 0 : square(least));
    return std::abs(value) < largest_meant ? variance : 0;
  }
};

LOCKSTEP_FOR_EACH_CPU void set_roundings(const double* values, Roundoff roundoff,
                                         std::span<double> variances) {
  for (size_t i = 0; i < variances.size(); ++i) variances[i] = roundoff.variance_of(values[i]);
}

// The usual case, in a form that a compiler can vectorise. It does nothing and returns false if a
// value might be exact or masked.
LOCKSTEP_FOR_EACH_CPU bool add_roundings(const double* values, Roundoff roundoff,
                                         std::span<double> variances) {
  size_t unusual = 0;
  for (size_t i = 0; i < variances.size(); ++i) {
    unusual += variances[i] > 0 || values[i] == 0 ? 0 : 1;
    unusual += std::abs(values[i]) + variances[i] < largest_meant ? 0 : 1;
  }
  for (size_t i = 0; unusual == 0 && i < variances.size(); ++i)
    variances[i] += roundoff.variance_of(values[i]);
  return unusual == 0;
}

// Keeps each value's variance beside it. Errors are taken to be independent, which holds well over
// the few steps of a norm or an activation.
class Variances : public Arithmetic {
 public:
  Variances(const Program& program, const Subject& subject)
      : program_(program), subject_(subject) {}

  size_t planes() const override { return 2; }

  // A recorded input may be a rounded copy of what the engine went on with. A weight is off only
  // if the engine's precision cannot hold it.
  void start(const Buffer& buffer, std::span<double> planes) const override {
    const Roundoff roundoff = roundoff_of(buffer.dtype);
    if (buffer.input)
      return set_roundings(planes.data(), roundoff, planes.subspan(buffer.size, buffer.size));
    for (size_t i = 0; i < buffer.size; ++i) {
      if (!is_held_exactly(planes[i], buffer.dtype))
        planes[buffer.size + i] = roundoff.variance_of(planes[i]);
    }
  }

  void apply(const ProgramStep& step, Lanes lanes) const override {
    const Lanes values = lanes.first(step.views.size());
    const Lanes variances = lanes.last(step.views.size());
    const Primitive& primitive = *step.primitive;
    carry(primitive, values, variances);
    primitive.apply(values);
    const Dtype dtype = program_.buffers[step.views[0].buffer].dtype;
    if (primitive.dependence == Dependence::Softmax) weigh_by_probabilities(values, variances);
    if (!rounds(step, dtype)) return;
    const bool is_looked_up = has_table_ && is_in_gelu(primitive.name);
    const bool is_stepwise =
        subject_.numerics.stepwise_activation && primitive.name.starts_with("gelu");
    // ggml takes log(1 + exp(x)) as it is written.
    const bool adds_to_one = subject_.numerics.ggml_kernels && primitive.name == "softplus";
    const Roundoff roundoff = roundoff_of(dtype);
    if (!is_looked_up && !is_stepwise && !adds_to_one && values[0].stride == 1 &&
        values[0].size > 1 &&
        add_roundings(values[0].data, roundoff, {variances[0].data, values[0].size}))
      return;
    for (size_t i = 0; i < values[0].size; ++i) {
      const double y = values[0][i];
      double& variance = variances[0][i];
      if (variance > 0 || !is_held_exactly(y, dtype)) variance += roundoff.variance_of(y);
      if (is_looked_up)
        variance +=
            square(f16_roundoff * std::max(std::abs(y), std::min(1.0, std::abs(values[1][i]))));
      if (adds_to_one) variance += square(e);
      if (is_stepwise) variance += square(subject_.u * values[1][i] / 2);
      if (!(std::abs(y) < largest_meant && variance < HUGE_VAL)) variance = 0;
    }
  }

 private:
  bool is_held_exactly(double value, Dtype dtype) const {
    if (dtype == Dtype::Integer) return true;
    const Precision type =
        dtype == Dtype::F32 || subject_.u == e ? Precision::F32 : subject_.numerics.precision;
    return round_to(type, static_cast<float>(value)) == value;
  }

  Roundoff roundoff_of(Dtype dtype) const {
    if (dtype == Dtype::Integer) return {};
    return dtype == Dtype::F32 ? Roundoff{e} : Roundoff{subject_.u, subject_.t};
  }

  bool rounds(const ProgramStep& step, Dtype dtype) const {
    switch (step.primitive->dependence) {
      case Dependence::Copied: return program_.buffers[step.views[1].buffer].dtype != dtype;
      case Dependence::Selected:
      case Dependence::Extreme:
      case Dependence::Taken:
      case Dependence::Put:
      case Dependence::PutAdd: return false;
      default: return true;
    }
  }

  // From the inputs' variances to the result's, before the step overwrites any input.
  void carry(const Primitive& primitive, Lanes x, Lanes v) const {
    const Lane out = v[0];
    switch (primitive.dependence) {
      case Dependence::Smooth:
      case Dependence::Cancelling:
      case Dependence::Jumping:
        // Most steps are linear in each input, and for those a formula gives the same.
        if (primitive.name == "mul") {
          for (size_t i = 0; i < out.size; ++i)
            out[i] = v[1][i] * square(x[2][i]) + v[2][i] * square(x[1][i]);
        } else if (primitive.name == "add" || primitive.name == "sub") {
          for (size_t i = 0; i < out.size; ++i) out[i] = v[1][i] + v[2][i];
        } else {
          for (size_t i = 0; i < out.size; ++i) out[i] = through_function(primitive, x, v, i);
        }
        return;
      case Dependence::Copied:
      case Dependence::Softmax: return copy_.apply(v);
      case Dependence::Selected:
        for (size_t i = 0; i < out.size; ++i) {
          const double gap = std::min(std::abs(x[2][i] - x[3][i]), largest_meant);
          out[i] = v[x[1][i] != 0 ? 2 : 3][i] + (v[1][i] > 0 ? v[1][i] * square(gap) : 0);
        }
        return;
      case Dependence::None:
      case Dependence::Ranks:
        for (size_t i = 0; i < out.size; ++i) out[i] = 0;
        return;
      case Dependence::Sum:
      case Dependence::RunningSum: return through_sum(x[1], v[1], out);
      case Dependence::Product: return through_product(x[1], v[1], out);
      case Dependence::Extreme: return through_extreme(primitive, x, v);
      case Dependence::Dot: return through_dot(x, v);
      case Dependence::Taken: return primitive.apply(std::array{out, v[1], x[2]});
      case Dependence::Put:
      case Dependence::PutAdd: return primitive.apply(std::array{out, x[1], v[2]});
    }
  }

  // The result is recomputed with each input moved as far as the limit lets it be off, which also
  // finds a kink or a jump that is within reach.
  static double through_function(const Primitive& primitive, Lanes x, Lanes v, size_t i) {
    std::array<double, 3> at{x[1][i], x.back()[i], 0};
    const double y = primitive.of_values(at[0], at[1], 0);
    const bool jumps = primitive.dependence == Dependence::Jumping;
    double variance = primitive.dependence == Dependence::Cancelling ? square(4 * e * at[0]) : 0;
    for (size_t input = 1; input < x.size(); ++input) {
      if (v[input][i] == 0) continue;
      const double reach = noise_limit * std::sqrt(v[input][i]);
      double moved = 0;
      for (const double side : {-reach, reach}) {
        at[input - 1] = x[input][i] + side;
        const double change = std::abs(primitive.of_values(at[0], at[1], 0) - y);
        moved = change > moved && change < HUGE_VAL ? change : moved;
      }
      at[input - 1] = x[input][i];
      // A jump is taken whole or not at all, so it must lie well within the limit.
      variance += square(moved / (jumps ? noise_limit / 2 : noise_limit));
    }
    return variance;
  }

  // Each addition rounds the sum so far, in f32.
  static void through_sum(Lane x, Lane v, Lane out) {
    double sum = 0;
    double squares = 0;
    double variance = 0;
    for (size_t i = 0; i < x.size; ++i) {
      const double term = std::abs(x[i]) < largest_meant ? x[i] : 0;
      sum += term;
      squares += square(term);
      const bool is_exact = term == 0 || (v[i] == 0 && sum == std::trunc(sum));
      variance += v[i] + (is_exact ? 0 : square(e / 2) * (square(sum) + squares));
      out[std::min(i, out.size - 1)] = variance;
    }
  }

  static void through_product(Lane x, Lane v, Lane out) {
    double product = 1;
    out[0] = 0;
    for (size_t i = 0; i < x.size; product *= x[i++])
      out[0] = out[0] * square(x[i]) + (v[i] + square(e * x[i])) * square(product);
  }

  // That of any value that could win.
  static void through_extreme(const Primitive& primitive, Lanes x, Lanes v) {
    double best = 0;
    primitive.apply(std::array{Lane{&best, 0, 1}, x[1]});
    double variance = 0;
    for (size_t i = 0; i < x[1].size; ++i) {
      if (square(x[1][i] - best) <= square(noise_limit) * v[1][i])
        variance = std::max(variance, v[1][i]);
    }
    v[0][0] = variance;
  }

  void through_dot(Lanes x, Lanes v) const {
    double variance = x.size() > 3 ? v[3][0] : 0;
    double terms = 0;
    for (size_t i = 0; i < x[1].size; ++i) {
      variance += v[1][i] * square(x[2][i]) + v[2][i] * square(x[1][i]);
      terms += square(x[1][i] * x[2][i]);
    }
    const bool is_tf32 = subject_.numerics.precision == Precision::Tf32 && x[1].size > 1;
    const double relative = square(e) * static_cast<double>(x[1].size);
    v[0][0] = variance + terms * (relative + (is_tf32 ? square(f16_roundoff) : 0));
  }

  // The result's plane holds the variances of the scores.
  static void weigh_by_probabilities(Lanes x, Lanes v) {
    const Lane p = x[0];
    double shared = 0;
    for (size_t i = 0; i < p.size; ++i) shared += square(p[i]) * v[0][i];
    for (size_t i = 0; i < p.size; ++i) {
      const double of_exp = p[i] > 0 ? 2 - std::log(p[i]) + std::sqrt(p.size) : 0;
      v[0][i] =
          square(p[i]) * (std::max(0.0, v[0][i] * (1 - 2 * p[i]) + shared) + square(e * of_exp));
    }
  }

  const Program& program_;
  const Subject& subject_;
  const Primitive& copy_ =
      *std::ranges::find(primitives(), Dependence::Copied, &Primitive::dependence);
  // Of f16 values, for GELU.
  bool has_table_ = subject_.numerics.ggml_kernels || subject_.numerics.f16_activation_table;
};

// Moves each value by a random share of its variance as soon as it has one. Over the long chains of
// a scan errors are far from independent, and only such runs show how they add up or cancel.
class NoisyRun final : public Variances {
 public:
  NoisyRun(const Program& program, const Subject& subject, uint64_t run)
      : Variances(program, subject), run_(run) {}

  void start(const Buffer& buffer, std::span<double> planes) const override {
    Variances::start(buffer, planes);
    shake({planes.data(), 1, buffer.size}, {&planes[buffer.size], 1, buffer.size}, buffer.size);
  }

  void apply(const ProgramStep& step, Lanes lanes) const override {
    Variances::apply(step, lanes);
    const Dependence dependence = step.primitive->dependence;
    if (dependence != Dependence::Put && dependence != Dependence::PutAdd)
      shake(lanes[0], lanes[step.views.size()], step.views[0].buffer);
  }

 private:
  // Equal values round alike, and so share a draw.
  void shake(Lane values, Lane variances, uint64_t seed) const {
    constexpr int dropped_bits = 52 - 10;
    for (size_t i = 0; i < values.size; ++i) {
      if (variances[i] == 0) continue;
      Random random({run_ << 32 | seed, std::bit_cast<uint64_t>(values[i]) >> dropped_bits});
      values[i] += std::sqrt(std::exchange(variances[i], 0)) * random.uniform();
    }
  }

  uint64_t run_;
};

// Chooses otherwise wherever scores are near a tie, as in a sparse attention's choice of keys.
class OtherChoices final : public Variances {
 public:
  using Variances::Variances;

  void apply(const ProgramStep& step, Lanes lanes) const override {
    Variances::apply(step, lanes);
    if (step.primitive->dependence == Dependence::Ranks)
      swap_near_ties(lanes[1], lanes[3], lanes[0]);
  }

 private:
  // The last ones chosen give way to the first ones left out.
  static void swap_near_ties(Lane scores, Lane variances, Lane chosen) {
    std::vector<double> ranked(scores.size);
    write_top_indices(scores, {ranked.data(), 1, ranked.size()});
    for (size_t in = chosen.size, out = chosen.size; in-- > 0 && out < ranked.size(); ++out) {
      const auto a = static_cast<size_t>(ranked[in]);
      const auto b = static_cast<size_t>(ranked[out]);
      if (!(scores[a] - scores[b] <= noise_limit * std::sqrt(variances[a] + variances[b]))) return;
      chosen[in] = ranked[out];
    }
  }
};

// Another choice is made whole or not at all, and the one that was tried is only an example. So in
// a row that it changes, the limit is this many times its largest change.
void allow_for_other_choices(const SequenceProgram& op, const Subject& subject, Matrix& noise) {
  constexpr double room = 3;
  const auto chooses = [](const ProgramStep& step) {
    return step.primitive->dependence == Dependence::Ranks;
  };
  if (std::ranges::none_of(op.bound.program->steps, chooses)) return;
  const Matrix other = op.run(subject.call, OtherChoices(*op.bound.program, subject));
  for (size_t row = noise.rows.begin; row < noise.rows.end; ++row) {
    double largest = 0;
    for (size_t i = 0; i < noise.cols; ++i)
      largest = std::max(largest, std::abs(other[row][i] - subject.y[row][i]));
    for (double& value : noise[row]) value = std::hypot(value, room * largest / noise_limit);
  }
}

double result_roundoff(const Program& program, const Subject& subject) {
  return program.buffers[0].dtype == Dtype::F32 ? e : subject.u;
}

}  // namespace

void predict(const RowProgram& op, const Subject& subject, Matrix& noise) {
  const double u = result_roundoff(*op.bound.program, subject);
  const Matrix planes = op.run(subject.call, Variances(*op.bound.program, subject));
  subject.call.compute.for_each(noise.rows, [&](size_t row) {
    const double* variances = &planes[row][noise.cols];
    const double* y = subject.y[row].data();
    double* own = noise[row].data();
    for (size_t i = 0, cols = noise.cols; i < cols; ++i)
      own[i] = std::sqrt(std::max(variances[i], square(u * y[i])));
  });
}

void predict(const SequenceProgram& op, const Subject& subject, Matrix& noise) {
  // Noise stands for the most that a rounding moves a value, and a draw has a third of its square.
  constexpr double of_bound = 3;
  const double u = result_roundoff(*op.bound.program, subject);
  Ensemble runs{subject.y, std::vector<Matrix>(usual_noisy_runs)};
  Compute compute = subject.call.compute;
  const Variances variances(*op.bound.program, subject);
  compute.threads = std::min(compute.threads, Machine(op.bound, variances).runs_that_fit());
  compute.for_each({0, usual_noisy_runs}, [&](size_t run) {
    runs.noisy[run] = op.run(subject.call, NoisyRun(*op.bound.program, subject, run));
  });
  noise = runs.pooled_variance(noise.cols);
  for (size_t i = 0; i < noise.values.size(); ++i)
    noise.values[i] = std::sqrt(of_bound * noise.values[i] + square(u * subject.y.values[i]));
  allow_for_other_choices(op, subject, noise);
}

// These give integers, or compute nothing.
void predict(const InputTensor& /*op*/, const Subject& /*subject*/, Matrix& /*noise*/) {}
void predict(const Given& /*op*/, const Subject& /*subject*/, Matrix& /*noise*/) {}
void predict(const Choose& /*op*/, const Subject& /*subject*/, Matrix& /*noise*/) {}
void predict(const Unknown& /*op*/, const Subject& /*subject*/, Matrix& /*noise*/) {}

}  // namespace lockstep::noise
