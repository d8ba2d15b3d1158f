#pragma once

#include "harness/diagnosis/evidence.hpp"
#include "reports/verdict.hpp"

namespace lockstep {

struct Proof {
  Hypothesis hypothesis;
  Evidence evidence;
};

// Tests hypotheses about one site: on a small probe around a wrong value, and those that survive it
// on all rows or a fair sample.
class Inquiry {
 public:
  Inquiry(const ReplayPlan& plan, const Model* model, size_t index, size_t row, size_t column);

  // Whether the hypothesis concerns ops that lead to this site.
  bool concerns(const Hypothesis& hypothesis) const;
  std::optional<Proof> prove(const Hypothesis& hypothesis);
  // The best proof of any form of the fault.
  std::optional<Proof> prove(const Fault& fault);
  // With what the model says, and where in a span the fault is.
  reports::Cause describe(const Proof& proof) const;

 private:
  std::optional<RowRange> outputs_near(size_t column) const;
  void choose_scenes();
  std::vector<std::vector<SiteKind>> places_of(const Fault& fault) const;
  Clue clue_of(const Hypothesis& hypothesis) const;
  std::vector<Guess> guesses_of(const Hypothesis& placed) const;

  const ReplayPlan& plan_;
  const Model* model_;
  size_t index_;
  size_t row_;
  Scene probe_;
  std::deque<Scene> scenes_;
};

}  // namespace lockstep
