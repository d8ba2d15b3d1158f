#pragma once

#include "reference/graph/graph.hpp"
#include "reports/verdict.hpp"

namespace lockstep {

// One row's share of the pictures of attention, by head and column of a picture.
struct AttentionLines {
  std::vector<double> expected;
  std::vector<double> actual;
};

// Keeps a bounded picture of one site for the reports, however many rows it has.
class DetailCollector {
 public:
  DetailCollector(Site site, reference::RowShape shape, const Timeline& timeline);

  // The worst value of one head in one row.
  void add_cell(size_t row, const reports::WorstValue& worst);
  // Empty unless the site holds scores or probabilities.
  AttentionLines draw(size_t row, std::span<const double> expected, std::span<const double> actual,
                      std::span<const double> limits) const;
  void add_attention(size_t row, const AttentionLines& lines);
  reports::SiteDetail finish() const;
  // Of the first row of each stretch, or none if the run has just one sequence.
  std::vector<int32_t> sequences() const;

 private:
  std::vector<double> draw_side(size_t row, std::span<const double> values,
                                std::span<const double> limits) const;

  Site site_;
  reference::RowShape shape_;
  const Timeline& timeline_;
  reports::SiteDetail detail_;
  std::vector<double> ratios_;  // by head and bin; negative where nothing was judged
  size_t picture_rows_;
  size_t picture_keys_;
  std::vector<double> expected_;  // probabilities, by head, row and key
  std::vector<double> actual_;
};

}  // namespace lockstep
