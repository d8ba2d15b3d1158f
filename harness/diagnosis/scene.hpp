#pragma once

#include "harness/faults/faults.hpp"
#include "harness/replay/recomputer.hpp"

namespace lockstep {

// A fault, how it happened, and in which of a scene's ops.
struct Hypothesis {
  const Fault* fault = nullptr;
  Guess guess;
  std::vector<SiteKind> at;
};

// Some rows of a suspect site, with the ops that lead to it from the nearest recorded sites.
class Scene {
 public:
  // Of a product, only `outputs` are compared, if any are given.
  Scene(const ReplayPlan& plan, const Model* model, size_t index, RowRange rows,
        std::optional<RowRange> outputs = {});
  Scene(const Scene&) = delete;
  Scene& operator=(const Scene&) = delete;

  // The nodes that may be at fault, in graph order. The site's own is the last.
  const std::vector<size_t>& suspects() const { return suspects_; }
  Clue clue(size_t suspect) const { return clue_in(plain_, suspect); }
  // Of recomputing the scene with a fault in these ops, in weights decoded or their equivalent.
  size_t cost(const std::vector<SiteKind>& at) const;

  const Matrix& actual() const { return compared_; }
  Matrix values_of(size_t node, RowRange rows) const { return plain_.values_of(node, rows); }
  const Replayed& clean() const { return clean_; }
  double roundoff() const { return storage_roundoff(plan_.options.numerics); }

  Matrix values_under(const Hypothesis& hypothesis) const;
  Replayed replay_under(const Hypothesis& hypothesis) const;

 private:
  void leave_out_near_ties();
  Clue clue_in(const Recomputer& recomputer, size_t suspect) const;
  std::set<size_t> reached_from(const std::vector<SiteKind>& at) const;
  Replayed recompute(Recomputer recomputer, const Hypothesis& hypothesis) const;

  const ReplayPlan& plan_;
  const Model* model_;
  size_t index_;
  std::optional<RowRange> outputs_;
  std::map<size_t, RowRange> rows_;  // by node, for the suspects and their inputs
  std::vector<size_t> suspects_;
  Matrix actual_;
  Matrix compared_;
  Recomputer plain_;
  Recomputer noisy_;
  Replayed clean_;
};

}  // namespace lockstep
