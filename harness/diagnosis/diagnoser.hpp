#pragma once

#include "harness/diagnosis/scene.hpp"
#include "harness/judge/tally.hpp"

namespace lockstep {

// Names the causes of one replay's findings, by recomputing each suspect op under every fault that
// it could have. A wrong name is worse than none.
class Diagnoser {
 public:
  explicit Diagnoser(const ReplayPlan& plan) : plan_(plan) {}

  // Sites come in graph order. One that passed, but with loud rows, gets a finding if a fault
  // accounts for them.
  void examine(size_t index, SiteJudgement& judgement);

  // Scores and probabilities show too little of some faults, so they take the cause that their
  // layer's attn_context shows.
  void share_causes(std::vector<SiteJudgement>& judgements) const;

 private:
  struct History {
    std::optional<Hypothesis> named;
    size_t fruitless_searches = 0;
  };

  std::optional<Hypothesis> investigate(size_t index, size_t row, reports::Finding& finding,
                                        History& history, bool needs_quiet_rows) const;

  const ReplayPlan& plan_;
  std::map<std::pair<SiteKind, bool>, History> histories_;  // of failing sites, and of loud ones
  std::set<int> with_unexplained_weights_;                  // layers
  std::map<int, reports::Cause> attention_causes_;          // by layer
};

}  // namespace lockstep
