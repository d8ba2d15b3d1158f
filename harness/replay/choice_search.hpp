#pragma once

#include "harness/replay/recomputer.hpp"

namespace lockstep {

// Where a trace lacks a choice of experts, a row that is near a tie may have gone either way. This
// tries the choices that rounding allows on the rows that fail under the exact one.
class ChoiceSearch {
 public:
  ChoiceSearch(const ReplayPlan& plan, size_t index, const Recomputer& recomputer);

  bool is_empty() const { return nodes_.empty(); }
  // Gives each failing row of `replayed` the values of a choice under which it passes, if any.
  void mend(Replayed& replayed, const Matrix& actual);

 private:
  // Computes the row from `nodes_[next]` on, under each allowed choice in turn.
  std::optional<Replayed> try_from(size_t next, Recomputer recomputer, const Matrix& actual,
                                   bool has_changed);

  const ReplayPlan& plan_;
  size_t index_;
  const Recomputer& recomputer_;
  std::vector<size_t> nodes_;  // the open choices, and what leads from them to the site
  size_t trials_left_ = 0;     // for the row in hand
  size_t fruitless_rows_ = 0;
};

}  // namespace lockstep
