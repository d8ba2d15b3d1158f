#pragma once

#include "harness/numerics/ensemble.hpp"

// Choosing the best few of some scores, as a router chooses experts. Near a tie a correct engine
// may choose otherwise than the reference, and the order of what it chooses is its own affair.
namespace lockstep {

class Ranking {
 public:
  // Of one row. `roundoff` is that of a stored score.
  Ranking(const Ensemble& scores, size_t row, double roundoff);

  // The choices of `count` that rounding allows, from the exact one to the least likely. Where
  // there are many, only the first few.
  std::vector<std::vector<double>> allowed_choices(size_t count) const;

  // Gives every other noisy run a choice that is allowed but not the exact one, if there is any.
  void vary(size_t run, std::span<double> choice) const;

  // Fills in what `actual` should be and its noise, such that it fails if rounding cannot explain
  // it, and by how far.
  void judge(std::span<const double> actual, std::span<double> expected,
             std::span<double> noise) const;

 private:
  // How far `better` leads `worse`, over the most that rounding can make up.
  double lead(size_t better, size_t worse) const;

  std::vector<double> scores_;
  std::vector<double> variances_;
  std::vector<size_t> order_;  // the best first
};

}  // namespace lockstep
