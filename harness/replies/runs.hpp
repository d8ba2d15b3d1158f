#pragma once

#include "harness/causes/hypothesis.hpp"
#include "harness/replies/batch.hpp"

// The reference, forced along the tokens of some replies.
namespace lockstep::replies {

// What replies are held to.
struct Standard {
  const reference::Graph& graph;
  Numerics numerics;
  reference::Compute compute;
};

// The logprobs of one row.
struct Distribution {
  std::span<const double> logits;
  double temperature = 1;
  double normaliser = 0;

  double operator[](Token id) const {
    return logits[static_cast<size_t>(id)] / temperature - normaliser;
  }
};

// It is called from several threads, but for one observation in the order of the runs.
using TakeRow = std::function<void(size_t run, size_t observation, const Distribution&)>;

// One exact run under each hypothesis. Runs share what they have in common, and go through a
// product together. A hypothesis that changes no op is the model as it is, with its value, if it
// has one, as the temperature.
void run_exactly(const Standard& standard, const Batch& batch,
                 std::span<const Hypothesis> hypotheses, const TakeRow& take);

// The ensemble under one hypothesis. Run 0 is its centre, and the others are the noisy runs.
void run_with_noise(const Standard& standard, const Batch& batch, const Hypothesis& hypothesis,
                    const TakeRow& take);

}  // namespace lockstep::replies
