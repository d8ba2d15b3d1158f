#pragma once

#include "harness/replay/op_replay.hpp"

namespace lockstep {

// Some rows of an op, under one of the ways in which an engine may round its inputs.
class RoundedOp {
 public:
  // In a span, nothing shows which of several ways the engine took. With `is_one_of_several`, the
  // noisy runs therefore start from unrounded inputs, so that the noise covers the difference.
  RoundedOp(const OpReplay& op, const Rounding& rounding, RowRange rows, bool is_one_of_several);

  // Where a few keys take all the attention, a head's error across a span is nearly one random
  // number, whose size the noisy runs may all miss by chance. So half of the spread of Q and K also
  // goes through the noise formula, as a floor.
  void add_spread_of_queries_and_keys();

  Replayed run();
  // Estimates of the values and noise, if there is a quick way to be sure that `actual` passes.
  std::optional<Replayed> run_if_right(const Matrix& actual) const;

 private:
  RowRounding rounding_of_input(size_t input) const;
  const Ensemble& input(size_t index) const {
    return rounded_[index] ? rounded_[index]->values() : *op_.inputs[index];
  }
  std::unique_ptr<Trial> prepare(RowRange rows, std::optional<size_t> run) const;
  size_t noisy_runs() const;
  Ensemble evaluate_stacked(Trial& trial) const;
  Ensemble evaluate_runs(Trial& trial) const;
  Replayed run_epoch(RowRange rows) const;

  const OpReplay& op_;
  const Rounding& rounding_;
  RowRange rows_;
  std::vector<std::optional<RoundedRows>> rounded_;  // by input
  std::vector<std::optional<Matrix>> spreads_;
};

}  // namespace lockstep
