#pragma once

#include <mutex>

#include "harness/diagnosis/hypothesis.hpp"
#include "harness/diagnosis/scope.hpp"
#include "harness/replay/recomputer.hpp"

namespace lockstep {

// Some rows of a suspect site, with the ops that lead to it from the nearest recorded sites.
class Scene {
 public:
  // Of a product, only `outputs` are compared, if any are given.
  Scene(const ReplayPlan& plan, const Model* model, size_t index, RowRange rows,
        std::optional<RowRange> outputs = {});
  // Part of a scene that has all outputs. Nothing is computed again.
  Scene(const Scene& whole, RowRange rows, std::optional<RowRange> outputs);
  Scene(const Scene&) = delete;
  Scene& operator=(const Scene&) = delete;

  // The nodes that may be at fault, in graph order. The site's own is the last.
  const std::vector<size_t>& suspects() const { return suspects_; }
  // From now on, clues show the noise of these values alone.
  void let_clues_use(const Cells& cells);
  Clue clue(size_t suspect) const { return clue_in(plain_, suspect); }
  bool is_at_hand(size_t node) const;

  const Matrix& actual() const { return actual_; }
  size_t first_column() const { return outputs_ ? outputs_->begin : 0; }
  Matrix values_of(size_t node, RowRange rows) const;
  const Replayed& clean() const { return clean_; }
  // The unit in which all hypotheses measure each value, so that they can be ranked: the model's
  // noise, grown to the size of the recorded values, which a fault may have made huge.
  const Matrix& common_units() const { return common_units_; }
  // The noise, or other values of its shape, with not_judged outside these cells.
  Matrix only_in(const Cells& cells, Matrix values) const;

  Matrix values_under(const Hypothesis& hypothesis) const;
  Replayed replay_under(const Hypothesis& hypothesis) const;
  // As budget.hpp counts it. Without a hypothesis, it is that of making the scene.
  double work_under(const Hypothesis* hypothesis, bool with_noise) const;

 private:
  using RowsByNode = std::map<size_t, RowRange>;

  RowsByNode rows_needed(RowRange rows, bool sees_whole_steps) const;
  const RowsByNode& rows_under(const Hypothesis& hypothesis) const;
  void find_units();
  void leave_out_near_ties();
  Clue clue_in(const Recomputer& recomputer, size_t suspect) const;
  std::set<size_t> reached_by(const Hypothesis& hypothesis) const;
  Replayed recompute(const Recomputer& before, const Hypothesis& hypothesis) const;

  const ReplayPlan& plan_;
  const Model* model_;
  size_t index_;
  std::optional<RowRange> outputs_;
  // For the suspects and their inputs. A faulty mask may show a row the rest of its step.
  RowsByNode causal_rows_;
  RowsByNode step_rows_;
  std::vector<size_t> suspects_;
  Matrix actual_;
  Recomputer plain_;
  Recomputer noisy_;
  Replayed clean_;
  Matrix common_units_;
  Matrix noise_for_clues_;
  mutable std::mutex remembering_;
  mutable std::map<std::tuple<size_t, size_t, size_t>, Matrix> remembered_;  // by node and rows
};

}  // namespace lockstep
