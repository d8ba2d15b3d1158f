#include "harness/replay/choice_search.hpp"

#include "base/progress.hpp"
#include "harness/findings/cell.hpp"

namespace lockstep {
namespace {

constexpr size_t trials_per_row = 64;
// Once this many rows have no excuse the site has diverged, and the rest need not be tried.
constexpr size_t most_fruitless_rows = 16;

bool row_passes(const Replayed& replayed, const Matrix& actual, size_t row) {
  return compare_elements(replayed.values.exact[row], actual[row], replayed.noise[row], noise_limit)
             .ratio <= 1;
}

}  // namespace

ChoiceSearch::ChoiceSearch(const ReplayPlan& plan, size_t index, const Recomputer& recomputer)
    : plan_(plan), index_(index), recomputer_(recomputer) {
  std::set<size_t> found{index};
  for (auto node = found.rbegin(); node != found.rend(); ++node) {
    for (const size_t input : plan.graph[*node].inputs) {
      if (plan.follows_open_choice(input)) found.insert(input);
    }
  }
  nodes_.assign(found.begin(), std::prev(found.end()));
}

void ChoiceSearch::mend(Replayed& replayed, const Matrix& actual) {
  for (size_t row = actual.rows.begin; row < actual.rows.end && !nodes_.empty(); ++row) {
    if (fruitless_rows_ == most_fruitless_rows || row_passes(replayed, actual, row)) continue;
    throw_if_interrupted();
    trials_left_ = trials_per_row;
    if (const auto other = try_from(0, recomputer_, actual.slice({row, row + 1}), false)) {
      std::ranges::copy(other->values.exact[row], replayed.values.exact[row].begin());
      std::ranges::copy(other->noise[row], replayed.noise[row].begin());
    } else if (trials_left_ < trials_per_row) {
      ++fruitless_rows_;
    }
  }
}

std::optional<Replayed> ChoiceSearch::try_from(size_t next, Recomputer recomputer,
                                               const Matrix& actual, bool has_changed) {
  for (; next < nodes_.size(); ++next) {
    const size_t node = nodes_[next];
    if (reference::kind_of(plan_.graph[node].op) != reference::OpKind::Choice) {
      if (has_changed) recomputer.hold(node, actual.rows);
      continue;
    }
    const auto choices = recomputer.allowed_choices(node, actual.rows.begin);
    for (size_t i = 0; i < choices.size() && trials_left_ > 0; ++i) {
      Matrix ids(actual.rows, choices[i].size());
      ids.values = choices[i];
      recomputer.hold_as(node, std::move(ids));
      if (auto found = try_from(next + 1, recomputer, actual, has_changed || i > 0)) return found;
    }
    return std::nullopt;
  }
  if (!has_changed) return std::nullopt;
  --trials_left_;
  Replayed replayed = recomputer.replay(index_, actual);
  if (!row_passes(replayed, actual, actual.rows.begin)) return std::nullopt;
  return replayed;
}

}  // namespace lockstep
