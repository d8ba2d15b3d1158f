#include "harness/replay/choices.hpp"

#include <set>

#include "harness/numerics/noise.hpp"

#include <numeric>

namespace lockstep {

Ranking::Ranking(const Ensemble& scores, size_t row, double roundoff)
    : scores_(scores.exact[row].begin(), scores.exact[row].end()), variances_(scores_.size()) {
  double mean = 0;
  for (size_t i = 0; i < scores_.size(); ++i) {
    for (const Matrix& run : scores.noisy) {
      const double deviation = run[row][i] - scores_[i];
      if (std::isfinite(deviation))
        variances_[i] += deviation * deviation / static_cast<double>(scores.noisy.size());
    }
    mean += variances_[i] / static_cast<double>(scores_.size());
  }
  // A few runs say little about one score, so their mean is a floor for all of them.
  for (size_t i = 0; i < scores_.size(); ++i)
    variances_[i] += mean + (std::isfinite(scores_[i]) ? std::pow(roundoff * scores_[i], 2) : 0);
  std::vector<double> order(scores_.size());
  reference::write_top_indices({scores_.data(), 1, order.size()}, {order.data(), 1, order.size()});
  order_.assign(order.begin(), order.end());
}

double Ranking::lead(size_t better, size_t worse) const {
  if (!(scores_[better] > scores_[worse])) return 0;
  return (scores_[better] - scores_[worse]) /
         (noise_limit * std::sqrt(variances_[better] + variances_[worse]));
}

std::vector<std::vector<double>> Ranking::allowed_choices(size_t count) const {
  constexpr size_t most = 24;
  // Each further choice gives up one of an earlier choice for the next in rank that it lacks. A
  // choice is a set of ranks, and the one whose worst lead is least is taken next.
  using Ranks = std::vector<size_t>;
  const auto worst_lead = [&](const Ranks& ranks) {
    double worst = 0;
    for (size_t rank = 0; rank < ranks.back(); ++rank) {
      if (!std::ranges::binary_search(ranks, rank))
        worst = std::max(worst, lead(order_[rank], order_[ranks.back()]));
    }
    return worst;
  };
  Ranks best(count);
  std::iota(best.begin(), best.end(), 0);
  std::set<std::pair<double, Ranks>> waiting{{-1, best}};
  std::set<Ranks> seen;
  std::vector<std::vector<double>> choices;
  while (!waiting.empty() && waiting.begin()->first <= 1 && choices.size() < most) {
    const Ranks ranks = waiting.extract(waiting.begin()).value().second;
    std::vector<double>& ids = choices.emplace_back();
    for (const size_t rank : ranks) ids.push_back(static_cast<double>(order_[rank]));
    for (size_t slot = 0; slot < count; ++slot) {
      Ranks next = ranks;
      const size_t end = slot + 1 < count ? ranks[slot + 1] : order_.size();
      if (++next[slot] < end && seen.insert(next).second) waiting.emplace(worst_lead(next), next);
    }
  }
  return choices;
}

void Ranking::vary(size_t run, std::span<double> choice) const {
  if (run % 2 == 0) return;
  const auto allowed = allowed_choices(choice.size());
  if (allowed.size() > 1)
    std::ranges::copy(allowed[1 + run / 2 % (allowed.size() - 1)], choice.begin());
}

void Ranking::judge(std::span<const double> actual, std::span<double> expected,
                    std::span<double> noise) const {
  constexpr double none = 1e-37;  // an index is exact
  std::ranges::copy(actual, expected.begin());
  std::ranges::fill(noise, none);
  const auto is_left_out = [&](size_t id) {
    return std::ranges::count(actual, static_cast<double>(id)) == 0;
  };
  const auto left_out = std::ranges::find_if(order_, is_left_out);
  if (left_out == order_.end()) return;
  for (size_t slot = 0; slot < actual.size(); ++slot) {
    const size_t id = reference::place_of(actual[slot], scores_.size());
    const bool is_valid = id < scores_.size() && actual[slot] >= 0 &&
                          std::ranges::count(actual.first(slot), actual[slot]) == 0;
    const double ratio = is_valid ? lead(*left_out, id) : HUGE_VAL;
    if (ratio <= 1) continue;
    expected[slot] = static_cast<double>(*left_out);
    if (std::isfinite(ratio))
      noise[slot] = std::abs(expected[slot] - actual[slot]) / (noise_limit * ratio);
  }
}

}  // namespace lockstep
