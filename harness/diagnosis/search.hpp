#pragma once

#include "harness/diagnosis/inquiry.hpp"

namespace lockstep {

// Generates the changes that the ops of an inquiry may have, and tests as many as its budget
// allows.
class Search {
 public:
  Search(Inquiry& inquiry, Budget& budget) : inquiry_(inquiry), budget_(budget) {}

  // Each of these adds to the proofs. A later one costs more, and is needed less often.
  void try_listed();
  void try_general();
  void try_dear();
  const std::vector<Proof>& proofs() const { return proofs_; }

  // Whether truncation, or a stray factor on the same ops, explains the values as well as a faint
  // proof does.
  bool has_a_decoy(const Proof& proof);
  // A fault is usually in every layer, so a known one is the likeliest. One that is known from a
  // site of another name must be sharp.
  std::optional<Proof> recall(const Hypothesis& known, bool is_of_another_site);

 private:
  using Add = std::function<void(const Suspect& suspect, Changes& changes)>;

  Hypotheses generate(const Generator& generator, const Add& add, Budget& budget);
  // The changes at this site that have the same fault.
  Hypotheses generate_like(const Hypothesis& known);
  void generate_the_cheap_ones();
  void add_those_in_one_phase(Hypotheses& hypotheses) const;
  Hypotheses screened(Hypotheses hypotheses, bool on_glance, Budget& budget) const;
  void test(Hypotheses hypotheses);

  Inquiry& inquiry_;
  Budget& budget_;
  bool has_generated_ = false;
  Hypotheses listed_;
  Hypotheses general_;
  Hypotheses decoys_;
  size_t tried_ = 0;
  std::vector<Proof> proofs_;
};

}  // namespace lockstep
