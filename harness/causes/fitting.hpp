#pragma once

#include "harness/causes/test_rows.hpp"

namespace lockstep {

// Fits a hypothesis's value to some cells of the rows.
class Fit {
 public:
  Fit(const TestRows& tested, const Cells& cells, Hypothesis hypothesis);

  // Searches from the best of `starts`. The value keeps that one's sign, and stays within the range
  // of the hypothesis's own starts.
  void search_from(const std::vector<double>& starts);
  // The best value so far, or with `is_final` the one of fewest digits that explains as well.
  double value(bool is_final);

 private:
  struct Point {
    double value = 0;
    std::vector<double> remainder;  // in common units
    double misfit = INFINITY;
  };

  Point at(double value);
  static double secant(const Point& best, const Point& other);

  const TestRows& tested_;
  Matrix units_;
  Hypothesis hypothesis_;
  Point best_;
};

}  // namespace lockstep
