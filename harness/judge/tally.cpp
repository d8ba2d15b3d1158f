#include "harness/judge/tally.hpp"

#include <algorithm>
#include <cmath>

#include "harness/judge/noise.hpp"

namespace lockstep {

reports::Place place_of(Site site) {
  return {site.layer == no_layer ? std::nullopt : std::optional(site.layer),
          std::string(site.name()), static_cast<int>(site.kind)};
}

reports::Finding finding_at(Site site, const Timeline& timeline, size_t row,
                            std::string_view method) {
  reports::Finding finding;
  finding.place = place_of(site);
  finding.method = method;
  finding.sequence = timeline[row].sequence;
  finding.position = timeline[row].position;
  finding.step = timeline[row].step;
  finding.token = timeline[row].token;
  return finding;
}

double error_ratio(double expected, double actual, double limit) {
  if (!std::isfinite(expected) || !std::isfinite(actual)) return reports::infinite_ratio;
  if (actual == expected) return 0;
  const double ratio = std::abs(actual - expected) / limit;
  return ratio < reports::infinite_ratio ? ratio : reports::infinite_ratio;  // NaN too
}

Cell compare_elements(std::span<const double> expected, std::span<const double> actual,
                      std::span<const double> limits) {
  Cell worst;
  bool has_signal = false;
  bool signal_shows = false;
  for (size_t i = 0; i < expected.size(); ++i) {
    if (limits[i] == not_judged) continue;
    const double ratio = error_ratio(expected[i], actual[i], limits[i]);
    if (ratio > worst.ratio) worst = {ratio, i, expected[i], actual[i], limits[i]};
    has_signal = has_signal || expected[i] != 0;
    signal_shows = signal_shows || std::abs(expected[i]) > limits[i];
  }
  worst.blind = has_signal && !signal_shows;
  return worst;
}

SiteJudgement not_recorded(Site site) {
  using reports::SiteStatus;
  return {{place_of(site),
           site.layout() == SiteLayout::Keys ? SiteStatus::Omitted : SiteStatus::Missing},
          {}};
}

Tally::Tally(Site site, reference::RowShape shape, const Timeline& timeline)
    : site_(site),
      shape_(shape),
      timeline_(timeline),
      wrong_heads_(std::max<size_t>(shape.heads, 1)),
      blind_rows_(wrong_heads_.size()) {}

void Tally::add_row(size_t row, std::span<const Cell> cells) {
  ++rows_;
  for (size_t head = 0; head < cells.size(); ++head) {
    const Cell& cell = cells[head];
    blind_rows_[head] += cell.blind ? 1 : 0;
    if (cell.ratio <= 1) continue;
    wrong_heads_[head] = true;
    fails_on_finite_inputs_ = fails_on_finite_inputs_ || std::isfinite(cell.expected);
  }
  const auto worst = std::ranges::max_element(cells, {}, &Cell::ratio);
  worst_ = std::max(worst_, worst->ratio);
  if (worst->ratio <= 1) return;
  ++wrong_rows_;
  const auto order = [&](size_t r) {
    return std::pair(timeline_[r].position, timeline_[r].sequence);
  };
  if (!first_ || order(row) < order(first_->row)) {
    first_ = {row, static_cast<size_t>(worst - cells.begin()), *worst};
  }
}

SiteJudgement Tally::finish(std::string_view method) const {
  using reports::SiteStatus;
  if (!first_) {
    const bool blind = 2 * std::ranges::max(blind_rows_) > rows_;
    return {{place_of(site_), blind ? SiteStatus::Unjudged : SiteStatus::Agrees, worst_}, {}};
  }
  reports::Finding finding = finding_at(site_, timeline_, first_->row, method);
  for (size_t head = 0; head < shape_.heads; ++head) {
    if (wrong_heads_[head]) finding.heads.push_back(head);
  }
  finding.head_count = shape_.heads;
  finding.head = first_->head;
  finding.column = first_->cell.column;
  finding.expected = first_->cell.expected;
  finding.actual = first_->cell.actual;
  finding.limit = first_->cell.limit;
  finding.ratio = first_->cell.ratio;
  finding.wrong_rows = wrong_rows_;
  finding.rows = rows_;
  const SiteStatus status = fails_on_finite_inputs_ ? SiteStatus::Diverges : SiteStatus::Inherits;
  return {{place_of(site_), status, worst_}, finding, first_->row};
}

}  // namespace lockstep
