#include "harness/replies/fits.hpp"

namespace lockstep::replies {
namespace {

constexpr double least_gain = 0.01;  // in the misfit, that is worth a run

// A value that cannot come near 0, such as RoPE's base, matters by its logarithm.
bool is_logarithmic(const Hypothesis& one) {
  return one.fault->parameter && one.fault->parameter->lowest > 0;
}

// A step from the model's own value stands for a derivative. A few others cover what lies too far
// off for that.
std::vector<double> first_values(const Hypothesis& one) {
  constexpr size_t most = 4;
  if (!one.is_fitted()) return {one.value};
  if (!std::isnan(one.value)) return {one.value, one.value * 0.97};
  std::vector<double> starts = one.starts;
  std::erase_if(starts, [&](double value) { return value <= 0 || value == one.own; });
  std::ranges::sort(starts);
  std::vector<double> values;
  if (one.own) values.push_back(*one.own * 0.85);
  // A factor that is left out.
  if (one.own.value_or(1) != 1 && !is_logarithmic(one)) values.push_back(1);
  const size_t stride = (starts.size() + most - 1) / most;
  for (size_t i = stride / 2; i < starts.size(); i += stride) values.push_back(starts[i]);
  return values;
}

}  // namespace

void Fits::add(const Hypotheses& hypotheses, size_t steps) {
  std::vector<std::pair<size_t, double>> values;
  for (const Hypothesis& one : hypotheses) {
    for (const double value : first_values(one)) values.emplace_back(tried_.size(), value);
    tried_.push_back({one, {}});
    if (one.is_fitted() && one.own)
      tried_.back().points.push_back({*one.own, residuals_.errors, misfit(residuals_.errors)});
  }
  try_values(values);
  refine(steps);
}

double Fits::mean_rms(const Errors& errors) const {
  double sum = 0;
  for (size_t place = 0; place < errors.size(); ++place)
    sum += is_used_[place] ? std::sqrt(std::min(mean_square(errors[place]), 1e30)) : 0;
  return sum / static_cast<double>(std::ranges::count(is_used_, true));
}

double Fits::misfit(const Errors& errors) const {
  return std::log1p(std::pow(mean_rms(errors), 2));
}

void Fits::try_values(const std::vector<std::pair<size_t, double>>& values) {
  Hypotheses runs;
  for (const auto& [index, value] : values)
    runs.emplace_back(tried_[index].hypothesis).value = value;
  std::vector<Errors> all = residuals_.under(runs);
  for (size_t i = 0; i < values.size(); ++i) {
    std::vector<Point>& points = tried_[values[i].first].points;
    const double own = misfit(all[i]);
    points.push_back({values[i].second, std::move(all[i]), own});
    std::ranges::stable_sort(points, {}, &Point::misfit);
  }
}

std::optional<std::pair<double, double>> Fits::next_step(const Tried& tried) const {
  if (!tried.hypothesis.is_fitted() || tried.points.size() < 2) return std::nullopt;
  const bool in_logs = is_logarithmic(tried.hypothesis);
  const Point& best = tried.points.front();
  const auto distance = [&](const Point& other) {
    return in_logs ? std::log(other.value / best.value) : other.value - best.value;
  };
  const Point& near =
      *std::ranges::min_element(std::span(tried.points).subspan(1), {},
                                [&](const Point& one) { return std::abs(distance(one)); });
  const double usual = mean_rms(best.errors);
  double along = 0;
  double length = 0;
  for (size_t place = 0; place < best.errors.size(); ++place) {
    const double weight =
        is_used_[place] ? 1 / (usual + std::sqrt(mean_square(best.errors[place]))) : 0;
    for (size_t i = 0; weight > 0 && i < best.errors[place].size(); ++i) {
      const double change = best.errors[place][i] - near.errors[place][i];
      along += weight * best.errors[place][i] * change;
      length += weight * change * change;
    }
  }
  const double share = along / length;  // of the way to the nearest point
  if (!std::isfinite(share)) return std::nullopt;
  Errors promised = best.errors;
  for (size_t place = 0; place < promised.size(); ++place) {
    for (size_t i = 0; i < promised[place].size(); ++i)
      promised[place][i] += share * (near.errors[place][i] - promised[place][i]);
  }
  const double step = share * distance(near);
  const double value = in_logs ? best.value * std::exp(std::clamp(step, -3.0, 3.0))
                               : std::max(0.0, best.value + step);
  const bool is_new = std::ranges::count(tried.points, value, &Point::value) == 0;
  if (!is_new || misfit(promised) > best.misfit - least_gain) return std::nullopt;
  return std::pair(misfit(promised), value);
}

void Fits::refine(size_t steps) {
  constexpr size_t at_once = 6;
  for (size_t step = 0; step < steps; ++step) {
    std::multimap<double, std::pair<size_t, double>> by_promise;
    for (size_t index = 0; index < tried_.size(); ++index) {
      if (const auto next = next_step(tried_[index]))
        by_promise.insert({next->first, {index, next->second}});
    }
    const double unexplained = misfit(residuals_.errors);
    double least = unexplained;
    for (const Tried& one : tried_)
      least = std::min(least, one.points.empty() ? least : one.points[0].misfit);
    std::vector<std::pair<size_t, double>> values;
    for (const auto& [promise, value] : by_promise) {
      // Far from its value a line promises too little, so only a much better one rules it out.
      if (values.size() < at_once && 8 * (unexplained - promise) > unexplained - least)
        values.push_back(value);
    }
    if (values.empty()) return;
    try_values(values);
  }
}

std::vector<Fits::Fit> Fits::ranked() const {
  std::vector<Fit> fits;
  for (const auto& [hypothesis, points] : tried_) {
    if (points.empty() || !(points[0].misfit < misfit(residuals_.errors) - least_gain)) continue;
    fits.push_back({hypothesis, points[0].misfit, points[0].errors});
    fits.back().hypothesis.value = points[0].value;
  }
  std::ranges::stable_sort(fits, {}, &Fit::misfit);
  return fits;
}

}  // namespace lockstep::replies
