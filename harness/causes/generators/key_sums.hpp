#pragma once

#include "harness/causes/generators/key_rule.hpp"

namespace lockstep::generators {

// Q, K and V of a failing attention, and those of any other layer that a source asks for.
class AttentionInputs {
 public:
  explicit AttentionInputs(const Suspect& suspect) : suspect_(suspect) {}
  const Matrix& of(const reference::Node& attention, size_t input);

 private:
  const Suspect& suspect_;
  std::map<size_t, Matrix> read_;  // by node
};

// For a few wrong heads of one row, running sums over the slots of what a source takes from and
// adds to the softmax. With them the result under any range costs no more than one key.
class KeySums {
 public:
  KeySums(const Suspect& suspect, AttentionInputs& inputs, const KeySource& source, size_t row);

  const SlotsOfRow& slots() const { return slots_; }
  size_t width() const { return meant_.size(); }
  // Against the recorded values, in units of the noise.
  double misfit(RowRange range) const;

 private:
  SlotsOfRow slots_;
  size_t value_dim_;
  // For each head, the sum of exp(score) times each column of the values, then that of exp(score).
  std::vector<double> meant_;
  Matrix changes_;  // by slot, of all the slots before it
  std::vector<double> actual_;
  std::vector<double> per_noise_;
};

}  // namespace lockstep::generators
