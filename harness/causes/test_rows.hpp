#pragma once

#include <mutex>

#include "harness/causes/scope.hpp"
#include "harness/causes/suspect.hpp"
#include "harness/replay/recomputer.hpp"

namespace lockstep {

// The rows of a failing site on which hypotheses are tested, with the ops that lead to it from the
// nearest recorded sites.
class TestRows {
 public:
  TestRows(const ReplayPlan& plan, const reference::Lifted& lifted, size_t index, RowRange rows);
  // Part of others, which have all outputs. Of a product, only `outputs` are then compared.
  TestRows(const TestRows& whole, RowRange rows, std::optional<RowRange> outputs);
  TestRows(const TestRows&) = delete;
  TestRows& operator=(const TestRows&) = delete;

  // The nodes that may be at fault, in graph order. The site's own is the last.
  const std::vector<size_t>& suspects() const { return suspects_; }
  // From now on, suspects show the noise of these values alone.
  void show_generators_only(const Cells& cells);
  // The rows are those of the site that generators should look at.
  Suspect suspect(size_t node, size_t first_wrong_row, size_t worst_row) const;

  const Matrix& actual() const { return actual_; }
  size_t first_column() const { return outputs_ ? outputs_->begin : 0; }
  Matrix values_of(size_t node, RowRange rows) const;
  const Replayed& faultless() const { return faultless_; }
  // The unit in which all hypotheses measure each value, so that they can be ranked: the model's
  // noise, grown to the size of the recorded values, which a fault may have made huge.
  const Matrix& common_units() const { return common_units_; }
  // The noise, or other values of its shape, with not_judged outside these cells.
  Matrix only_in(const Cells& cells, Matrix values) const;

  Matrix values_under(const Hypothesis& hypothesis) const;
  Replayed replay_under(const Hypothesis& hypothesis) const;
  // As budget.hpp counts it. Without a hypothesis, it is that of setting these rows up.
  double work_under(const Hypothesis* hypothesis, bool with_noise) const;

 private:
  using RowsByNode = std::map<size_t, RowRange>;

  RowsByNode rows_needed(RowRange rows, bool sees_whole_steps) const;
  const RowsByNode& rows_under(const Hypothesis& hypothesis) const;
  void find_units();
  void leave_out_near_ties();
  bool is_at_hand(size_t node) const;
  std::set<size_t> reached_by(const Hypothesis& hypothesis) const;
  Replayed recompute(const Recomputer& before, const Hypothesis& hypothesis) const;

  const ReplayPlan& plan_;
  const reference::Lifted& lifted_;
  size_t index_;
  std::optional<RowRange> outputs_;
  // For the suspects and their inputs. A faulty mask may show a row the rest of its step.
  RowsByNode causal_rows_;
  RowsByNode step_rows_;
  std::vector<size_t> suspects_;
  Matrix actual_;
  Recomputer plain_;
  Recomputer noisy_;
  Replayed faultless_;
  Matrix common_units_;
  Matrix noise_for_generators_;
  mutable std::mutex remembering_;
  mutable std::map<std::tuple<size_t, size_t, size_t>, Matrix> remembered_;  // by node and rows
};

}  // namespace lockstep
