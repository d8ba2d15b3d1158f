#pragma once

#include "harness/causes/suspect.hpp"
#include "harness/replies/runs.hpp"

namespace lockstep::replies {

// What an engine may be doing, of which only the logits are known. Each try is a whole forward
// pass, so these are the listed faults in every layer at once, and little else. They refer to this
// object.
class Suppositions {
 public:
  Suppositions(const Standard& standard, double temperature);
  Suppositions(const Suppositions&) = delete;
  Suppositions& operator=(const Suppositions&) = delete;

  // A small step towards each of the commonest wrong constants.
  Hypotheses directions(const Timeline& timeline) const;

  // In tiers, of which the first is the likeliest and the cheapest to try. With `layer`, which a
  // bisection has found, they concern that layer alone.
  std::array<Hypotheses, 4> all(const Timeline& timeline, int32_t first_wrong_position,
                                std::optional<int> layer) const;

  // A factor on the output of each attention and FFN.
  Hypotheses gains() const;
  // Every matrix in blocks of 32 values of that many bits.
  Hypothesis quantised_weights(int bits) const;

 private:
  Hypotheses of_each_op(std::span<void (*const)(Suspect&)> generators,
                        const Timeline& timeline) const;
  Hypothesis temperature() const;
  Hypotheses windows(int32_t first_wrong_position) const;

  const Standard& standard_;
  const reference::Graph& graph_ = standard_.graph;
  reference::Lifted lifted_;
  double temperature_;
};

}  // namespace lockstep::replies
