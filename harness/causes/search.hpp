#pragma once

#include "harness/causes/generators/generators.hpp"
#include "harness/causes/tester.hpp"

namespace lockstep {

// Generates hypotheses about the ops that lead to a site, and tests as many as its budget
// allows.
class Search {
 public:
  Search(Tester& tester, Budget& budget) : tester_(tester), budget_(budget) {}

  // Each of these adds to the proofs. A later one costs more, and is needed less often.
  void try_listed();
  void try_general();
  void try_costly();
  const std::vector<Proof>& proofs() const { return proofs_; }

  // Whether truncation, or a stray factor on the same ops, explains the values as well as a faint
  // proof does.
  bool has_a_null_rival(const Proof& proof);
  // A fault is usually in every layer, so a known one is the likeliest. One that is known from a
  // site of another name must be sharp.
  std::optional<Proof> recall(const Hypothesis& known, bool is_of_another_site);

 private:
  using Add = std::function<void(Suspect&)>;

  Hypotheses generate(const Generator& generator, const Add& add, Budget& budget);
  void generate_the_cheap_ones();
  void add_those_in_one_phase(Hypotheses& hypotheses) const;
  Hypotheses screened(Hypotheses hypotheses, bool on_worst, Budget& budget) const;
  void test(Hypotheses hypotheses);

  Tester& tester_;
  Budget& budget_;
  bool has_generated_ = false;
  Hypotheses listed_;
  Hypotheses general_;
  Hypotheses nulls_;
  size_t tried_ = 0;
  std::vector<Proof> proofs_;
};

}  // namespace lockstep
