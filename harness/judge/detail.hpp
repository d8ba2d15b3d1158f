#pragma once

#include "reference/graph.hpp"
#include "reports/verdict.hpp"

namespace lockstep {

// Keeps a bounded picture of one site for the reports, however many rows it has.
class DetailCollector {
 public:
  DetailCollector(Site site, reference::RowShape shape, const Timeline& timeline);

  // The worst value of one head in one row.
  void add_cell(size_t row, const reports::WorstValue& worst);
  // Does nothing unless the site holds scores or probabilities.
  void add_attention(size_t row, std::span<const double> expected, std::span<const double> actual,
                     std::span<const double> limits);
  reports::SiteDetail finish() const;

 private:
  void draw(std::vector<double>& picture, size_t row, size_t head, std::span<const double> values,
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
