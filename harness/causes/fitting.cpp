#include "harness/causes/fitting.hpp"

#include <fmt/format.h>

#include <cmath>

#include "harness/causes/evidence.hpp"

namespace lockstep {
namespace {

struct Point {
  double value = 0;
  std::vector<double> remainder = {};  // in common units
  double misfit = INFINITY;
};

// The least-squares value on the line through two points, on a scale of logarithms.
double secant(const Point& best, const Point& other) {
  double along = 0;
  double length = 0;
  for (size_t i = 0; i < best.remainder.size(); ++i) {
    const double change = best.remainder[i] - other.remainder[i];
    along += best.remainder[i] * change;
    length += change * change;
  }
  const double step = std::log(other.value / best.value) * along / length;
  return best.value * std::exp(std::clamp(step, -1.0, 1.0));
}

}  // namespace

double fitted_value(const TestRows& tested, const Cells& cells, Hypothesis hypothesis,
                    const std::vector<double>& starts, bool is_final) {
  const Matrix units = tested.only_in(cells, tested.common_units());
  const auto at = [&](double value) {
    hypothesis.value = value;
    Point point{value, tested.values_under(hypothesis).values, 0};
    for (size_t i = 0; i < point.remainder.size(); ++i) {
      const double actual = tested.actual().values[i];
      double& remainder = point.remainder[i];
      const bool says_nothing =
          units.values[i] == not_judged || (!std::isfinite(actual) && !std::isfinite(remainder));
      remainder = says_nothing ? 0 : in_units(actual - remainder, units.values[i]);
      point.misfit += remainder * remainder;
    }
    return point;
  };
  Point best{hypothesis.starts.front()};
  for (const double start : starts) {
    if (Point point = at(start); point.misfit < best.misfit) best = std::move(point);
  }
  if (!std::isfinite(best.misfit)) return best.value;

  // An absurd value, such as an epsilon that silences a norm, would mimic other faults.
  const auto size = [](double value) { return std::abs(value); };
  const double largest = 2 * size(std::ranges::max(hypothesis.starts, {}, size));
  constexpr int most_steps = 12;
  Point other = at(best.value * 1.01);
  for (int step = 0, idle = 0; step < most_steps && idle < 2; ++step) {
    const double next = std::clamp(secant(best, other), -largest, largest);
    if (!std::isfinite(next) || next == best.value) break;
    other = at(next);
    constexpr double progress = 0.98;  // two steps that gain less than this end the search
    idle = other.misfit < progress * best.misfit ? 0 : idle + 1;
    if (other.misfit < best.misfit) std::swap(best, other);
  }

  if (hypothesis.fault->parameter.value().kind == Parameter::Kind::Count)
    return std::round(best.value);
  const bool is_hopeless = !(best.misfit <= 100 * static_cast<double>(best.remainder.size()));
  // A fitted value is only known to within the noise, and three standard errors add 3 squared.
  const double as_good = 1.01 * best.misfit + 3 * 3;
  for (int digits = 1; digits < 8 && is_final && !is_hopeless; ++digits) {
    const double rounded = std::stod(fmt::format("{:.{}g}", best.value, digits));
    // An engine's own f32 arithmetic shifts the last digits.
    if (std::abs(rounded / best.value - 1) < 2e-6 && digits < 4) return rounded;
    // The errors of a row are not independent, so a value that a person would type gets more room.
    if (at(rounded).misfit < as_good * (digits == 1 ? 1.2 : 1)) return rounded;
  }
  return best.value;
}

}  // namespace lockstep
