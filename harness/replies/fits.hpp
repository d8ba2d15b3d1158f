#pragma once

#include "harness/replies/residuals.hpp"

namespace lockstep::replies {

// Hypotheses, each with the value that best explains some rows.
class Fits {
 public:
  struct Fit {
    Hypothesis hypothesis;
    double misfit = HUGE_VAL;
    Errors errors = {};  // in all rows, also those that were not used
  };

  // They are fitted to the rows for which `is_used` is set.
  Fits(const Residuals& residuals, std::vector<bool> is_used)
      : residuals_(residuals), is_used_(std::move(is_used)) {}

  // Tries each at its value or at its starts. The few that promise most then take up to `steps`
  // steps of Gauss and Newton's method.
  void add(const Hypotheses& hypotheses, size_t steps);

  // The best first. Those that explain nothing are left out.
  std::vector<Fit> ranked() const;
  // From the mean of the rows' RMS, so that no few rows decide, and on a scale of logarithms.
  double misfit(const Errors& errors) const;

 private:
  struct Point {
    double value;
    Errors errors;
    double misfit;
  };
  struct Tried {
    Hypothesis hypothesis;
    std::vector<Point> points;  // the best first
  };

  double mean_rms(const Errors& errors) const;
  void refine(size_t steps);
  void try_values(const std::vector<std::pair<size_t, double>>& values);
  // The misfit that the next step promises, and its value.
  std::optional<std::pair<double, double>> next_step(const Tried& tried) const;

  const Residuals& residuals_;
  std::vector<bool> is_used_;
  std::vector<Tried> tried_;
};

}  // namespace lockstep::replies
