#pragma once

#include "harness/replay/op_replay.hpp"
#include "harness/replay/plan.hpp"

namespace lockstep {

// Recomputes the sites of a plan. It holds the values of those that it is told to, and reads any
// other input from the trace. A copy shares what is held.
class Recomputer {
 public:
  Recomputer(const ReplayPlan& plan, bool with_noise);

  // From the trace if it has these rows, or else computed.
  void hold(size_t index, RowRange rows, const Alteration& alteration = {});
  void hold_as(size_t index, Matrix values);
  // The rows that are not marked get back the values that another recomputer holds.
  void restore_other_rows(size_t index, const std::vector<bool>& marked, const Recomputer& other);
  bool holds(size_t index, RowRange rows) const;
  void release(size_t index) { held_.erase(index); }

  Ensemble compute_unseen(size_t index, RowRange rows, const Alteration& alteration = {}) const;
  // As recorded, as held, or else computed from what is. Only a held node has noisy runs.
  Matrix values_of(size_t index, RowRange rows, std::optional<size_t> run = {}) const;
  std::vector<std::vector<double>> allowed_choices(size_t index, size_t row) const;
  // What the rows of `actual` should be.
  Replayed replay(size_t index, const Matrix& actual, const Alteration& alteration = {}) const;

  reference::Compute compute;
  size_t noisy_runs;
  bool screens_products = false;  // as OpReplay::may_screen

  // Across missing sites, a 16-bit engine's noise is thousands of times the rounding of a product
  // in f32, which takes half the time.
  reference::Compute compute_for(size_t index, bool is_in_a_span) const;

 private:
  using Held = std::shared_ptr<const Ensemble>;

  template <typename Use>
  auto with_op(size_t index, RowRange rows, const Alteration& alteration, const Use& use) const;

  const ReplayPlan& plan_;
  bool with_noise_;
  std::map<size_t, Held> held_;  // by node
};

}  // namespace lockstep
