#pragma once

#include "harness/causes/budget.hpp"
#include "harness/causes/evidence.hpp"

namespace lockstep {

struct Proof {
  Hypothesis hypothesis;
  Scope scope;        // the restrictions without which it does not hold
  Evidence evidence;  // within them
  bool is_sharp = false;

  bool is_scoped() const { return !scope.empty() || !hypothesis.only_in_rows.empty(); }
  double misfit() const { return evidence.misfit + evidence.misfit_elsewhere; }
};

// Tests hypotheses about one site, on ever more of its values: the worst row or few, then some
// dozens around the first wrong one, and then all rows or a fair sample. Only every other wrong row
// is used to generate, fit and screen them, so that the rest is held out to confirm them.
class Tester {
 public:
  Tester(const ReplayPlan& plan, const reference::Lifted& lifted, size_t index, size_t row,
         const reports::Finding& finding);

  const ReplayPlan& plan() const { return plan_; }
  const TestRows& around() const { return around_; }
  const TestRows& worst() const { return *worst_; }
  const TestRows& screening() const { return *screening_; }  // around(), with few outputs
  Suspect suspect(size_t node) const { return around_.suspect(node, row_, worst_row_); }
  const Scope& scope() const { return scope_; }
  bool is_pooled() const { return is_pooled_; }

  // These fit the hypothesis's value, if it has one, and return its misfit if it is promising. Any
  // thread may call them.
  std::optional<double> try_on_worst(Hypothesis& hypothesis) const;
  std::optional<double> try_on_screening(Hypothesis& hypothesis) const;
  double misfit_on_worst(const Hypothesis& hypothesis) const;

  // `tried` is how many hypotheses it was chosen from.
  std::optional<Proof> prove(const Hypothesis& hypothesis, size_t tried, Budget& budget);
  // For a fault that is already known from another site. It must be sharp.
  std::optional<Proof> prove_around(const Hypothesis& hypothesis) const;
  // On the values that a proof rests on, as Proof::misfit().
  double misfit_of(const Hypothesis& hypothesis, const Cells& cells, Budget& budget);

 private:
  using AllRows = std::vector<const TestRows*>;

  void split_the_evidence();
  void choose_small_parts();
  const AllRows& proof_rows(Budget& budget);
  std::optional<double> screen(const TestRows& tested, const Hypothesis& hypothesis) const;
  std::optional<Proof> prove_on(const AllRows& parts, const Hypothesis& hypothesis,
                                size_t tried) const;
  bool settle_value(Proof& proof, Budget& budget);

  const ReplayPlan& plan_;
  const reference::Lifted& lifted_;
  size_t index_;
  size_t row_;
  bool is_pooled_;
  size_t worst_row_ = 0;
  Scope scope_;
  TestRows around_;
  Cells chosen_;
  Cells screened_;  // the chosen ones within the scope
  Cells held_out_;
  std::optional<TestRows> worst_;
  std::optional<TestRows> screening_;
  std::deque<TestRows> larger_;
  AllRows proof_rows_;
};

}  // namespace lockstep
