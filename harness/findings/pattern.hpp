#pragma once

#include <set>

#include "reference/graph/graph.hpp"
#include "reports/verdict.hpp"

namespace lockstep {

// Collects what the wrong values of a site have in common.
class PatternFinder {
 public:
  PatternFinder(const Timeline& timeline, size_t width) : timeline_(timeline), columns_(width) {}

  void add_row(size_t row, bool is_wrong);
  // One head of a row, of which some value is past `limit_factor` times its limit.
  void add_values(std::span<const double> expected, std::span<const double> actual,
                  std::span<const double> limits, double limit_factor);
  reports::Pattern finish() const;

 private:
  struct Count {
    size_t rows = 0;
    size_t wrong = 0;
  };

  std::string phase() const;

  const Timeline& timeline_;
  std::set<size_t> positions_;
  std::map<int32_t, bool> is_wrong_by_sequence_;
  std::vector<bool> columns_;
  // By kind of step: the first of a sequence, a later one of several rows, and a later single row.
  std::array<Count, 3> steps_;
  size_t wrong_values_ = 0;
  size_t zeros_ = 0;
  size_t nans_ = 0;
  size_t infinities_ = 0;
  // The factors that would bring every expected value within its limit of the actual one.
  double lowest_factor_ = -INFINITY;
  double highest_factor_ = INFINITY;
};

}  // namespace lockstep
