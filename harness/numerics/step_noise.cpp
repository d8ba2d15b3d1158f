#include "harness/numerics/step_noise.hpp"

#include <bit>
#include <utility>

#include "base/dense_math.hpp"
#include "base/named.hpp"
#include "base/random.hpp"
#include "reference/codecs/small_floats.hpp"

namespace lockstep::noise {
namespace {

using namespace reference;

constexpr double largest_meant = Roundoff::largest_meant;

bool is_in_gelu(std::string_view primitive) {
  return primitive.starts_with("gelu") || primitive == "tanh" || primitive == "erf";
}

bool is_addition(const Primitive& primitive) {
  return primitive.name == "add" || primitive.name == "sub";
}

// Values of any narrower type are computed with in f32.
double arithmetic_roundoff(Dtype dtype) { return dtype == Dtype::F64 ? 0x1p-53 : e; }

// How far quick library functions are off at y = function(x), in units of that roundoff. They take
// exp(x) as exp2(x log2 e), and a function that levels off as a difference from its bound.
using ErrorOfKernels = double (*)(double x, double y);

ErrorOfKernels error_of_kernels(std::string_view primitive) {
  constexpr ErrorOfKernels absolute = [](double, double) { return 2.0; };
  constexpr ErrorOfKernels of_angle = [](double x, double) { return 2 + std::abs(x); };
  constexpr ErrorOfKernels relative = [](double, double y) { return 2 * y; };
  static constexpr auto errors = std::to_array<Choice<ErrorOfKernels>>(
      {{"exp", [](double x, double y) { return (2 + std::abs(x)) * y; }},
       {"pow",
        [](double, double y) { return y == 0 ? 0 : (1 + std::abs(std::log(std::abs(y)))) * y; }},
       {"log", absolute},
       {"log2", absolute},
       {"tanh", absolute},
       {"erf", absolute},
       {"sigmoid", absolute},
       {"softplus", absolute},
       {"sin", of_angle},
       {"cos", of_angle},
       {"rsqrt", relative}});
  const auto* found = find_named(errors, primitive);
  return found != nullptr ? found->value : nullptr;
}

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

// The result is recomputed with each input moved as far as the limit lets it be off, which also
// finds a kink or a jump that is within reach.
double through_function(const Primitive& primitive, Lanes x, Lanes v, size_t i, double f,
                        ErrorOfKernels of_kernel) {
  std::array<double, 3> at{x[1][i], x.back()[i], 0};
  const double y = primitive.of_values(at[0], at[1], 0);
  const bool jumps = primitive.dependence == Dependence::Jumping;
  double variance = primitive.dependence == Dependence::Cancelling ? square(4 * f * at[0]) : 0;
  if (of_kernel != nullptr && std::isfinite(at[0] + y)) variance += square(f * of_kernel(at[0], y));
  for (size_t input = 1; input < x.size(); ++input) {
    if (v[input][i] == 0) continue;
    const double reach = noise_limit * std::sqrt(v[input][i]);
    double moved = 0;
    // A truth value jumps only at 0.
    const double to_zero = jumps && std::abs(x[input][i]) < reach ? -x[input][i] : reach;
    const std::array sides{-reach, reach, to_zero};
    for (const double side : std::span(sides).first(jumps ? 3 : 2)) {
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

// Each addition rounds the sum so far.
void through_sum(Lane x, Lane v, Lane out, double f, double of_parts) {
  double sum = 0;
  double squares = 0;
  double variance = 0;
  for (size_t i = 0; i < x.size; ++i) {
    const double term = std::abs(x[i]) < largest_meant ? x[i] : 0;
    sum += term;
    squares += square(term);
    const bool is_exact = term == 0 || (v[i] == 0 && sum == std::trunc(sum));
    variance += v[i] + (is_exact ? 0 : square(f / 2) * (square(sum) + squares));
    out[std::min(i, out.size - 1)] = variance + of_parts * (square(sum) + squares);
  }
}

void through_product(Lane x, Lane v, Lane out, double f) {
  double product = 1;
  out[0] = 0;
  for (size_t i = 0; i < x.size; product *= x[i++])
    out[0] = out[0] * square(x[i]) + (v[i] + square(f * x[i])) * square(product);
}

// That of any value that could win.
void through_extreme(const Primitive& primitive, Lanes x, Lanes v) {
  double best = 0;
  primitive.apply(std::array{Lane{&best, 0, 1}, x[1]});
  double variance = 0;
  for (size_t i = 0; i < x[1].size; ++i) {
    if (square(x[1][i] - best) <= square(noise_limit) * v[1][i])
      variance = std::max(variance, v[1][i]);
  }
  v[0][0] = variance;
}

void through_dot(Lanes x, Lanes v, double of_squared_terms, double of_squared_sum) {
  double variance = x.size() > 3 ? v[3][0] : 0;
  double terms = 0;
  double sum = 0;
  for (size_t i = 0; i < x[1].size; ++i) {
    variance += v[1][i] * square(x[2][i]) + v[2][i] * square(x[1][i]);
    terms += square(x[1][i] * x[2][i]);
    sum += x[1][i] * x[2][i];
  }
  v[0][0] = variance + terms * of_squared_terms + square(sum) * of_squared_sum;
}

// The result's plane holds the variances of the scores.
void weigh_by_probabilities(Lanes x, Lanes v, double f) {
  const Lane p = x[0];
  double shared = 0;
  for (size_t i = 0; i < p.size; ++i) shared += square(p[i]) * v[0][i];
  for (size_t i = 0; i < p.size; ++i) {
    const double of_exp = p[i] > 0 ? 2 - std::log(p[i]) + std::sqrt(p.size) : 0;
    v[0][i] =
        square(p[i]) * (std::max(0.0, v[0][i] * (1 - 2 * p[i]) + shared) + square(f * of_exp));
  }
}

// The last ones chosen give way to the first ones left out.
void swap_near_ties(Lane scores, Lane variances, Lane chosen) {
  std::vector<double> ranked(scores.size);
  write_top_indices(scores, {ranked.data(), 1, ranked.size()});
  for (size_t in = chosen.size, out = chosen.size; in-- > 0 && out < ranked.size(); ++out) {
    const auto a = static_cast<size_t>(ranked[in]);
    const auto b = static_cast<size_t>(ranked[out]);
    if (!(scores[a] - scores[b] <= noise_limit * std::sqrt(variances[a] + variances[b]))) return;
    chosen[in] = ranked[out];
  }
}

bool has_error(const Sheet& variances) {
  bool found = false;
  if (variances.row_stride + variances.col_stride == 0) return *variances.data > 0;
  variances.for_each([&](size_t row, size_t col) { found |= variances.at(row, col) > 0; });
  return found;
}

// By Cauchy and Schwarz, the product of two rows' results bounds the sum of their squared terms.
std::vector<double> roots_of_fourth_powers(const Sheet& factor) {
  std::vector<double> sums(factor.rows);
  factor.for_each(
      [&](size_t row, size_t col) { sums[row] += square(square(factor.at(row, col))); });
  for (double& sum : sums) sum = std::sqrt(sum);
  return sums;
}

}  // namespace

const SmallFloat* small_float_of(Dtype dtype) {
  switch (dtype) {
    case Dtype::F16: return &half_float;
    case Dtype::Bf16: return &brain_float;
    case Dtype::E4m3: return &e4m3;
    case Dtype::E5m2: return &e5m2;
    default: return nullptr;
  }
}

Variances::Variances(const Program& program, const Subject& subject)
    : program_(program), subject_(subject), terms_(is_formula_ ? program.buffers.size() : 0, 1) {
  for (size_t index = 0; is_formula_ && index < program.steps.size(); ++index) {
    const ProgramStep& step = program.steps[index];
    const Dependence dependence = step.primitive->dependence;
    size_t& terms = terms_[step.views[0].buffer];
    if (dependence == Dependence::Dot || dependence == Dependence::Sum)
      terms = step.views[1].length;
    if (dependence == Dependence::Copied) terms = std::max(terms, terms_[step.views[1].buffer]);
  }
}

Roundoff Variances::roundoff_of(Dtype dtype) const {
  if (dtype == Dtype::Integer) return {};
  if (dtype == Dtype::OfEngine) return {subject_.u, subject_.t};
  const SmallFloat* type = small_float_of(dtype);
  if (type == nullptr) return {arithmetic_roundoff(dtype)};
  return {type->spacing_at(1) / 2,
          subject_.numerics.flush_to_zero ? type->smallest_normal : type->spacing_at(0) / 2};
}

bool Variances::is_held_exactly(double value, Dtype dtype) const {
  if (dtype == Dtype::Integer) return true;
  if (dtype == Dtype::F64) return value == std::trunc(value);  // our own rounding hides the rest
  if (const SmallFloat* type = small_float_of(dtype)) return type->nearest(value) == value;
  const Precision type =
      dtype == Dtype::F32 || subject_.u == e ? Precision::F32 : subject_.numerics.precision;
  return round_to(type, static_cast<float>(value)) == value;
}

// A formula's operands are stored in the types that it states.
bool Variances::is_exact(const Buffer& buffer) const {
  return is_formula_ && buffer.weight && buffer.dtype != Dtype::OfEngine;
}

// A recorded input may be a rounded copy of what the engine went on with. A weight is off only
// if the engine's precision cannot hold it.
void Variances::start(const Buffer& buffer, std::span<double> planes) const {
  const Roundoff roundoff = roundoff_of(buffer.dtype);
  if (buffer.input)
    return set_roundings(planes.data(), roundoff, planes.subspan(buffer.size, buffer.size));
  for (size_t i = 0; i < buffer.size; ++i) {
    if (!is_held_exactly(planes[i], buffer.dtype))
      planes[buffer.size + i] = roundoff.variance_of(planes[i]);
  }
}

void Variances::apply(const ProgramStep& step, Lanes lanes) const {
  const Lanes values = lanes.first(step.views.size());
  const Lanes variances = lanes.last(step.views.size());
  carry(step, values, variances);
  step.primitive->apply(values);
  if (step.primitive->dependence == Dependence::Softmax)
    weigh_by_probabilities(values, variances, arithmetic_roundoff(dtype_of(step)));
  finish(step, values, variances);
}

// As through_dot, with a product of matrices for each of its sums.
void Variances::apply(const ProgramStep& step, std::span<const Sheet> sheets,
                      const Multiply& multiply) const {
  const Sheet y = sheets[0];
  const Sheet a = sheets[1];
  const Sheet b = sheets[2];
  const Sheet of_y = sheets[3];
  const Sheet of_a = sheets[4];
  const Sheet of_b = sheets[5];
  multiply(a, b, y);
  const Summing summing = summing_of(step);
  const bool a_is_off = has_error(of_a);
  const bool b_is_off = has_error(of_b);
  const auto squares_of = [](const Sheet& factor, std::vector<double>& memory) {
    return factor.alike(memory,
                        [&](size_t row, size_t col) { return square(factor.at(row, col)); });
  };
  // Beside the rounding of a 16-bit result that of its sum hardly counts, so a bound will do.
  constexpr double negligible = 1.0 / 1024;
  std::array<std::vector<double>, 3> memory;
  if (!a_is_off && !b_is_off &&
      summing.of_squared_terms <= negligible * square(roundoff_of(dtype_of(step)).relative)) {
    const std::vector<double> left = roots_of_fourth_powers(a);
    const std::vector<double> right = roots_of_fourth_powers(b);
    of_y.for_each([&](size_t row, size_t col) {
      of_y.at(row, col) = summing.of_squared_terms * left[row] * right[col];
    });
  } else {
    multiply(a.alike(memory[0],
                     [&](size_t row, size_t col) {
                       return of_a.at(row, col) + summing.of_squared_terms * square(a.at(row, col));
                     }),
             squares_of(b, memory[1]), of_y);
  }
  if (b_is_off) {
    const Sheet more = y.alike(memory[2], [](size_t, size_t) { return 0.0; });
    multiply(squares_of(a, memory[0]), of_b, more);
    of_y.for_each([&](size_t row, size_t col) { of_y.at(row, col) += more.at(row, col); });
  }
  for (size_t row = 0; row < y.rows; ++row) {
    const Lane values{&y.at(row, 0), y.col_stride, y.cols};
    const Lane variances{&of_y.at(row, 0), y.col_stride, y.cols};
    for (size_t i = 0; i < y.cols; ++i) variances[i] += summing.of_squared_sum * square(values[i]);
    finish(step, {&values, 1}, {&variances, 1});
  }
}

void Variances::finish(const ProgramStep& step, Lanes values, Lanes variances) const {
  if (!rounds(step)) return;
  const Primitive& primitive = *step.primitive;
  const Numerics& numerics = subject_.numerics;
  const Dtype dtype = dtype_of(step);
  const bool is_looked_up =
      (numerics.ggml_kernels || numerics.f16_activation_table) && is_in_gelu(primitive.name);
  const bool is_stepwise = numerics.stepwise_activation && primitive.name.starts_with("gelu");
  // ggml takes log(1 + exp(x)) as it is written.
  const bool adds_to_one = numerics.ggml_kernels && primitive.name == "softplus";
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
    if (is_stepwise) variance += square(std::max(subject_.u, roundoff.relative) * values[1][i] / 2);
    if (!(std::abs(y) < largest_meant && variance < HUGE_VAL)) variance = 0;
  }
}

bool Variances::rounds(const ProgramStep& step) const {
  switch (step.primitive->dependence) {
    case Dependence::Copied: return program_.buffers[step.views[1].buffer].dtype != dtype_of(step);
    case Dependence::Selected:
    case Dependence::Extreme:
    case Dependence::Taken:
    case Dependence::Put:
    case Dependence::PutAdd: return false;
    default: return true;
  }
}

// A kernel may take (a - b) c as a c - b c, or (a + b) + c as a + (b + c). It then rounds values of
// the size of a and b, however small their sum is. And it may start a long sum from its bias.
Roundoff Variances::roundoff_of_regrouping(const ProgramStep& step) const {
  const Dtype dtype = dtype_of(step);
  if (!is_formula_ || dtype == Dtype::Integer) return {};
  const size_t out = step.views[0].buffer;
  const ProgramStep& reader =
      program_.steps[std::min(program_.last_step_using(out), program_.steps.size() - 1)];
  const bool is_added_to = reader.views[0].buffer != out && is_addition(*reader.primitive);
  const size_t terms = std::max(terms_[step.views[1].buffer], terms_[step.views[2].buffer]);
  Roundoff roundoff = is_added_to ? roundoff_of(dtype) : Roundoff{};
  roundoff.relative = std::max(roundoff.relative, arithmetic_roundoff(dtype) * std::sqrt(terms));
  return roundoff;
}

// If a sum is stored in parts, relative to its squared terms and its own square.
double Variances::variance_of_parts(size_t terms) const {
  const Numerics& numerics = subject_.numerics;
  const size_t parts = std::min(numerics.split_k, terms);
  return parts > 1 ? square(product_roundoff(numerics)) * static_cast<double>(parts) / 2 : 0;
}

Variances::Summing Variances::summing_of(const ProgramStep& step) const {
  if (dtype_of(step) == Dtype::Integer) return {0, 0};
  const Numerics& numerics = subject_.numerics;
  const size_t terms = step.views[1].length;
  const auto count = static_cast<double>(terms);
  const double f = arithmetic_roundoff(dtype_of(step));
  const double of_factors =
      numerics.precision == Precision::Tf32 && terms > 1 ? square(f16_roundoff) : 0;
  if (!is_formula_) return {square(f) * count + of_factors, 0};
  const double truncating = numerics.truncating_accumulator ? count / 16 : 0;
  const double of_sums = square(f * (std::sqrt(count) + truncating)) + variance_of_parts(terms);
  // Under a filter, a smooth image gives long runs of terms of one sign, which cancel only later.
  // A sum that climbs for half of its terms, one by one, errs by an eighth of their count.
  const double of_runs = square(f * std::min(count, 2048.0) / 8);
  // Terms of one sign may all be cut off the same way, so the sum itself counts too.
  return {of_sums + of_runs + of_factors, of_sums + of_factors};
}

// From the inputs' variances to the result's, before the step overwrites any input.
void Variances::carry(const ProgramStep& step, Lanes x, Lanes v) const {
  const Primitive& primitive = *step.primitive;
  const double f = arithmetic_roundoff(dtype_of(step));
  const Lane out = v[0];
  switch (primitive.dependence) {
    case Dependence::Smooth:
    case Dependence::Cancelling:
    case Dependence::Jumping:
      // Most steps are linear in each input, and for those a formula gives the same.
      if (primitive.name == "mul") {
        for (size_t i = 0; i < out.size; ++i)
          out[i] = v[1][i] * square(x[2][i]) + v[2][i] * square(x[1][i]);
      } else if (is_addition(primitive)) {
        const Roundoff regrouping = roundoff_of_regrouping(step);
        for (size_t i = 0; i < out.size; ++i)
          out[i] =
              v[1][i] + v[2][i] +
              (is_formula_ ? regrouping.variance_of(x[1][i]) + regrouping.variance_of(x[2][i]) : 0);
      } else {
        const auto of_kernel = is_formula_ ? error_of_kernels(primitive.name) : nullptr;
        for (size_t i = 0; i < out.size; ++i)
          out[i] = through_function(primitive, x, v, i, f, of_kernel);
      }
      return;
    case Dependence::Copied:
    case Dependence::Softmax:
      for (size_t i = 0; i < out.size; ++i) out[i] = v[1][i];
      return;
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
    case Dependence::RunningSum:
      return through_sum(x[1], v[1], out, f, is_formula_ ? variance_of_parts(x[1].size) : 0);
    case Dependence::Product: return through_product(x[1], v[1], out, f);
    case Dependence::Extreme: return through_extreme(primitive, x, v);
    case Dependence::Dot: {
      const Summing summing = summing_of(step);
      return through_dot(x, v, summing.of_squared_terms, summing.of_squared_sum);
    }
    case Dependence::Taken: return primitive.apply(std::array{out, v[1], x[2]});
    case Dependence::Put: return primitive.apply(std::array{out, x[1], v[2]});
    case Dependence::PutAdd: {
      const size_t place = std::min(place_of(x[1][0], out.size), out.size - 1);
      const Roundoff roundoff = roundoff_of(dtype_of(step));
      // Terms that meet in one place may come in any order.
      if (x[0][place] != 0)
        out[place] += roundoff.variance_of(x[0][place]) + roundoff.variance_of(x[2][0]);
      return primitive.apply(std::array{out, x[1], v[2]});
    }
  }
}

void NoisyRun::start(const Buffer& buffer, std::span<double> planes) const {
  Variances::start(buffer, planes);
  shake({planes.data(), 1, buffer.size}, {&planes[buffer.size], 1, buffer.size}, buffer.size);
}

void NoisyRun::finish(const ProgramStep& step, Lanes values, Lanes variances) const {
  Variances::finish(step, values, variances);
  const Dependence dependence = step.primitive->dependence;
  if (dependence != Dependence::Put && dependence != Dependence::PutAdd)
    shake(values[0], variances[0], step.views[0].buffer);
}

// Equal values round alike, and so share a draw.
void NoisyRun::shake(Lane values, Lane variances, uint64_t seed) const {
  constexpr int dropped_bits = 52 - 10;
  for (size_t i = 0; i < values.size; ++i) {
    if (variances[i] == 0) continue;
    Random random({run_ << 32 | seed, std::bit_cast<uint64_t>(values[i]) >> dropped_bits});
    values[i] += std::sqrt(std::exchange(variances[i], 0)) * random.uniform();
  }
}

bool OtherChoices::can_differ(const Program& program) {
  return std::ranges::any_of(program.steps, [](const ProgramStep& step) {
    return step.primitive->dependence == Dependence::Ranks;
  });
}

void OtherChoices::finish(const ProgramStep& step, Lanes values, Lanes variances) const {
  Variances::finish(step, values, variances);
  if (step.primitive->dependence == Dependence::Ranks)
    swap_near_ties(values[1], variances[1], values[0]);
}

// Another choice is made whole or not at all, and the one that was tried is only an example. So
// where it makes a change, the limit is several times the largest.
void OtherChoices::allow_for(const Matrix& other, const Matrix& exact, size_t width,
                             Matrix& noise) {
  constexpr double room = 3;
  for (size_t first = 0; first < noise.values.size(); first += width) {
    double largest = 0;
    for (size_t i = first; i < first + width; ++i)
      largest = std::max(largest, std::abs(other.values[i] - exact.values[i]));
    for (size_t i = first; i < first + width; ++i)
      noise.values[i] = std::hypot(noise.values[i], room * largest / noise_limit);
  }
}

}  // namespace lockstep::noise
