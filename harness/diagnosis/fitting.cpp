#include "harness/diagnosis/fitting.hpp"

#include <fmt/format.h>

#include <cmath>

#include "harness/diagnosis/evidence.hpp"

namespace lockstep {
namespace {

struct Point {
  double value = 0;
  std::vector<double> remainder;  // in common units
  double misfit = INFINITY;
};

Point try_value(const Scene& scene, Hypothesis& hypothesis, double value) {
  hypothesis.guess.value = value;
  Point point{value, scene.values_under(hypothesis).values, 0};
  for (size_t i = 0; i < point.remainder.size(); ++i) {
    const double unit = common_unit(scene, i);
    const double remainder = (scene.actual().values[i] - point.remainder[i]) / unit;
    point.remainder[i] = unit == not_judged ? 0 : remainder;
    point.misfit += point.remainder[i] * point.remainder[i];
  }
  return point;
}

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

double fit_parameter(const Scene& scene, Hypothesis hypothesis, const std::vector<double>& starts) {
  Point best;
  for (const double start : starts) {
    if (!(start > 0)) continue;
    Point point = try_value(scene, hypothesis, start);
    if (point.misfit < best.misfit) best = std::move(point);
  }
  if (!std::isfinite(best.misfit)) return starts.front();

  // An absurd value, such as an epsilon that silences a norm, would mimic other faults.
  const double highest = 8 * std::ranges::max(starts);
  constexpr int most_steps = 12;
  Point other = try_value(scene, hypothesis, best.value * 1.01);
  for (int step = 0, idle = 0; step < most_steps && idle < 2; ++step) {
    const double next = std::min(secant(best, other), highest);
    if (!std::isfinite(next) || next == best.value) break;
    other = try_value(scene, hypothesis, next);
    constexpr double progress = 0.98;  // two steps that gain less than this end the search
    idle = other.misfit < progress * best.misfit ? 0 : idle + 1;
    if (other.misfit < best.misfit) std::swap(best, other);
  }

  if (hypothesis.fault->parameter->kind == Parameter::Kind::Count) return std::round(best.value);
  const bool is_hopeless = best.misfit > 100 * static_cast<double>(best.remainder.size());
  for (int digits = 1; digits < 8 && !is_hopeless; ++digits) {
    const double rounded = std::stod(fmt::format("{:.{}g}", best.value, digits));
    // An engine's own f32 arithmetic shifts the last digits.
    if (std::abs(rounded / best.value - 1) < 2e-6 && digits < 4) return rounded;
    // A fitted value is only known to within the noise, and three standard errors add 3 squared.
    const double as_good = 1.01 * best.misfit + 3 * 3;
    if (try_value(scene, hypothesis, rounded).misfit < as_good) return rounded;
  }
  return best.value;
}

}  // namespace lockstep
