#pragma once

#include "harness/replies/runs.hpp"

namespace lockstep::replies {

// By observation and listed token: the engine's logprob less the predicted one, in units of the
// row's noise. A row of several is centred, so that its normaliser drops out.
using Errors = std::vector<std::vector<double>>;

// It is infinite for a row that is not finite.
double mean_square(std::span<const double> errors);

// One observation beside the reference.
struct ComparedRow {
  std::vector<double> expected;  // for the listed tokens
  double noise = 0;
  // The likeliest token that is not listed, and by how many noises it is above the list's lowest.
  Logprob unlisted;
  double omission = 0;
  std::optional<bool> has_same_top;  // if the engine has listed its likeliest tokens
  double kl = 0;
  double kl_of_noise = 0;  // the same estimate, for the noisy runs
};

// How far some replies are from the reference, or from the reference with a supposed fault.
class Residuals {
 public:
  // `others` are run in the same pass, which is quicker than under() afterwards.
  Residuals(Standard held_to, std::vector<Reply> replies, const Hypothesis& supposed = {},
            std::span<const Hypothesis> others = {});

  std::vector<Errors> under(std::span<const Hypothesis> hypotheses) const;

  const Standard standard;
  const Batch batch;
  std::vector<ComparedRow> rows;
  Errors errors;
  std::vector<Errors> under_others;

 private:
  std::vector<double> errors_of(size_t observation, std::vector<double> predicted) const;
};

}  // namespace lockstep::replies
