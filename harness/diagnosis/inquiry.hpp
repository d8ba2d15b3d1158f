#pragma once

#include "harness/diagnosis/budget.hpp"
#include "harness/diagnosis/evidence.hpp"

namespace lockstep {

struct Proof {
  Hypothesis hypothesis;
  Scope scope;        // the restrictions without which it does not hold
  Evidence evidence;  // within them
  bool is_sharp = false;

  bool is_scoped() const { return !scope.empty() || !hypothesis.only_in_rows.empty(); }
  double misfit() const { return evidence.misfit + evidence.misfit_elsewhere; }
};

// Tests hypotheses about one site, on ever more of its values: a glance at a row or a few, a probe
// of some dozens, and then all rows or a fair sample. Only every other wrong row of the probe is
// used to generate, fit and screen them, so that the rest can confirm.
class Inquiry {
 public:
  Inquiry(const ReplayPlan& plan, const Model* model, size_t index, size_t row,
          const reports::Finding& finding);

  const ReplayPlan& plan() const { return plan_; }
  const Scene& scene() const { return wide_; }  // the probe, with every output
  const Scene& glance() const { return *glance_; }
  const Scene& probe() const { return *probe_; }
  const Scope& scope() const { return scope_; }
  bool is_pooled() const { return is_pooled_; }
  size_t first_wrong_row() const { return row_; }
  size_t glanced_row() const { return glanced_row_; }  // the most wrong

  // These fit the hypothesis's value, if it has one, and return its misfit if it is promising. Any
  // thread may call them.
  std::optional<double> try_on_glance(Hypothesis& hypothesis) const;
  std::optional<double> try_on_probe(Hypothesis& hypothesis) const;
  double misfit_on_glance(const Hypothesis& hypothesis) const;

  // `tried` is how many hypotheses it was chosen from.
  std::optional<Proof> prove(const Hypothesis& hypothesis, size_t tried, Budget& budget);
  // For a fault that is already known from another site. It must be sharp.
  std::optional<Proof> prove_on_probe(const Hypothesis& hypothesis) const;
  // On the values that a proof rests on, as Proof::misfit().
  double misfit_of(const Hypothesis& hypothesis, const Cells& cells, Budget& budget);

 private:
  using Scenes = std::vector<const Scene*>;

  void split_the_evidence();
  void choose_small_scenes();
  const Scenes& proof_scenes(Budget& budget);
  std::optional<double> screen(const Scene& scene, const Hypothesis& hypothesis) const;
  std::optional<Proof> prove_on(const Scenes& scenes, const Hypothesis& hypothesis,
                                size_t tried) const;
  bool settle_value(Proof& proof, Budget& budget);

  const ReplayPlan& plan_;
  const Model* model_;
  size_t index_;
  size_t row_;
  bool is_pooled_;
  size_t glanced_row_ = 0;
  Scope scope_;
  Scene wide_;
  Cells chosen_;
  Cells screened_;  // the chosen ones within the scope
  Cells held_out_;
  std::optional<Scene> glance_;
  std::optional<Scene> probe_;
  std::deque<Scene> larger_;
  Scenes proof_scenes_;
};

}  // namespace lockstep
