#pragma once

#include <optional>

#include "harness/judge/detail.hpp"
#include "harness/judge/pattern.hpp"
#include "reference/graph.hpp"
#include "reports/verdict.hpp"

namespace lockstep {

reports::Place place_of(Site site);

// A finding at `row`, with the fields that the timeline gives.
reports::Finding finding_at(Site site, const Timeline& timeline, size_t row,
                            std::string_view method);

// Error over limit. A value that is not finite, on either side, never agrees.
double error_ratio(double expected, double actual, double limit);

// One head of one row (or the whole row, without heads), by its worst value.
struct Cell {
  double ratio = 0;
  size_t column = 0;
  double expected = 0;
  double actual = 0;
  double limit = 0;
  bool blind = false;             // zeros would have passed too
  double sensitivity = INFINITY;  // the smallest error in a factor that would have failed
  double squares = 0;             // of the ratios of all its values
  size_t values = 0;
};

Cell compare_elements(std::span<const double> expected, std::span<const double> actual,
                      std::span<const double> limits);

struct SiteJudgement {
  reports::SiteResult result;
  std::optional<reports::Finding> finding;
  size_t finding_row = 0;
  // In place of a finding: the row whose errors are largest as a whole, by their RMS over the most
  // that rounding gives.
  std::optional<reports::Finding> loudest = {};
};

// For a site that was chosen but is not in the trace.
SiteJudgement not_recorded(Site site);

// Sums up the cells of one site.
class Tally {
 public:
  Tally(Site site, reference::RowShape shape, const Timeline& timeline);

  void add_row(size_t row, std::span<const double> expected, std::span<const double> actual,
               std::span<const double> limits);
  // One cell for each head.
  void add_row(size_t row, std::span<const Cell> cells);
  // Beside cells, for the pictures of attention.
  void add_attention(size_t row, std::span<const double> expected, std::span<const double> actual);
  SiteJudgement finish(std::string_view method);

 private:
  struct Failure {
    size_t row;
    size_t head;
    Cell cell;
  };

  reports::Finding describe(const Failure& failure, std::string_view method) const;

  Site site_;
  reference::RowShape shape_;
  const Timeline& timeline_;
  std::optional<Failure> first_;
  std::optional<Failure> loudest_;
  double loudness_ = 0;
  size_t loud_rows_ = 0;
  PatternFinder pattern_;
  DetailCollector detail_;
  std::vector<float> sensitivities_;
  std::vector<bool> wrong_heads_;
  std::vector<size_t> blind_rows_;  // by head
  size_t rows_ = 0;
  size_t wrong_rows_ = 0;
  bool fails_on_finite_inputs_ = false;
  double worst_ = 0;
};

}  // namespace lockstep
