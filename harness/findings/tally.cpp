#include "harness/findings/tally.hpp"

#include <algorithm>
#include <cmath>

#include "harness/findings/groups.hpp"
#include "reports/breakdown.hpp"

namespace lockstep {

reports::Place place_of(Site site) {
  return {site.layer == no_layer ? std::nullopt : std::optional(site.layer),
          std::string(site.name.text())};
}

Site site_at(const reports::Place& place) {
  return {SiteName(place.site), place.layer.value_or(no_layer)};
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

SiteJudgement not_recorded(Site site) {
  using reports::SiteStatus;
  return {site,
          {place_of(site),
           site.layout() == SiteLayout::Keys ? SiteStatus::Omitted : SiteStatus::Missing},
          {}};
}

Tally::Tally(Site site, reference::RowShape shape, const Timeline& timeline, double noises)
    : site_(site),
      shape_(shape),
      timeline_(timeline),
      noises_(noises),
      pattern_(timeline, shape.width),
      detail_(site, shape, timeline),
      gains_(std::max<size_t>(shape.heads, 1)),
      worst_of_heads_(gains_.size()),
      wrong_heads_(gains_.size()),
      blind_rows_(wrong_heads_.size()),
      row_ratios_(timeline.size()) {}

Tally::JudgedRow Tally::judge_row(size_t row, std::span<const double> expected,
                                  std::span<const double> actual, std::span<const double> limits,
                                  double factor) {
  JudgedRow judged{row, std::vector<Cell>(gains_.size()),
                   detail_.draw(row, expected, actual, limits)};
  for (size_t head = 0; head < judged.cells.size(); ++head) {
    const auto of = [&](std::span<const double> values) {
      return values.subspan(head * shape_.width, shape_.width);
    };
    judged.cells[head] = compare_elements(of(expected), of(actual), of(limits), factor);
    if (judged.cells[head].ratio <= 1) continue;
    const std::lock_guard lock(adding_to_pattern_);
    pattern_.add_values(of(expected), of(actual), of(limits), factor);
  }
  return judged;
}

void Tally::add_row(const JudgedRow& judged) {
  detail_.add_attention(judged.row, judged.attention);
  add_row(judged.row, judged.cells);
}

void Tally::add_attention(size_t row, std::span<const double> expected,
                          std::span<const double> actual) {
  if (site_.layout() != SiteLayout::Keys) return;
  detail_.add_attention(row,
                        detail_.draw(row, expected, actual, std::vector<double>(expected.size())));
}

void Tally::add_row(size_t row, std::span<const Cell> cells) {
  rows_.add(row);
  double squares = 0;
  size_t values = 0;
  for (size_t head = 0; head < cells.size(); ++head) {
    const Cell& cell = cells[head];
    blind_rows_[head] += cell.blind ? 1 : 0;
    detail_.add_cell(row, {timeline_[row].position, head, cell.column, cell.expected, cell.actual,
                           cell.ratio, timeline_[row].sequence});
    gains_[head].add(cell.gain);
    if (cell.ratio >= worst_of_heads_[head].cell.ratio) worst_of_heads_[head] = {row, head, cell};
    squares += cell.squares;
    values += cell.values;
    if (std::isfinite(cell.sensitivity))
      sensitivities_.push_back(static_cast<float>(cell.sensitivity));
    if (cell.ratio <= 1) continue;
    wrong_heads_[head] = true;
    fails_on_finite_inputs_ = fails_on_finite_inputs_ || std::isfinite(cell.expected);
  }
  const auto worst = std::ranges::max_element(cells, {}, &Cell::ratio);
  worst_ = std::max(worst_, worst->ratio);
  row_ratios_[row] = worst->ratio;
  pattern_.add_row(row, worst->ratio > 1);
  const Failure here{row, static_cast<size_t>(worst - cells.begin()), *worst};
  const double rms =
      noises_ * std::sqrt(squares / static_cast<double>(std::max<size_t>(values, 1)));
  total_rms_ += rms;
  const double rms_ratio = rms / row_rms_limit;
  rows_past_rms_limit_ += rms_ratio > 1 ? 1 : 0;
  if (rms_ratio > largest_rms_ratio_) {
    largest_rms_ratio_ = rms_ratio;
    largest_rms_ = here;
  }
  if (worst->ratio <= 1) return;
  ++wrong_rows_;
  const auto order = [&](size_t r) {
    return std::pair(timeline_[r].position, timeline_[r].sequence);
  };
  if (!first_ || order(row) < order(first_->row)) first_ = here;
}

reports::Finding Tally::describe(const Failure& failure, std::string_view method) const {
  reports::Finding finding = finding_at(site_, timeline_, failure.row, method);
  for (size_t head = 0; head < shape_.heads; ++head) {
    if (wrong_heads_[head] || head == failure.head) finding.heads.push_back(head);
  }
  finding.head_count = shape_.heads;
  finding.head = failure.head;
  finding.column = failure.cell.column;
  finding.expected = failure.cell.expected;
  finding.actual = failure.cell.actual;
  finding.limit = failure.cell.limit;
  finding.ratio = failure.cell.ratio;
  finding.wrong_rows = wrong_rows_;
  finding.rows = rows_.size();
  return finding;
}

reports::Breakdown Tally::by_sequence() const {
  GroupTally groups;
  for (const RowRange run : rows_.runs()) {
    for (size_t row = run.begin; row < run.end; ++row)
      groups.add(timeline_[row].sequence, row_ratios_[row]);
  }
  return groups.finish("sequence");
}

void Tally::fail_heads(std::span<const double> ratios, SiteJudgement& judgement) const {
  const auto worst = static_cast<size_t>(std::ranges::max_element(ratios) - ratios.begin());
  reports::Finding& finding = judgement.finding.emplace(describe(worst_of_heads_[worst], "replay"));
  finding.heads.clear();
  for (size_t head = 0; head < shape_.heads; ++head) {
    if (ratios[head] > 1) finding.heads.push_back(head);
  }
  finding.is_pooled = judgement.has_wrong_gain = true;
  finding.ratio = judgement.result.ratio = ratios[worst];
  finding.wrong_rows = rows_.size();
  judgement.finding_row = worst_of_heads_[worst].row;
  judgement.largest_rms.reset();
  judgement.result.status = reports::SiteStatus::Diverges;
}

SiteJudgement Tally::finish(std::string_view method) {
  using reports::SiteStatus;
  SiteJudgement judgement{site_, {place_of(site_), SiteStatus::Agrees, worst_}, {}};
  judgement.result.detail = detail_.finish();
  judgement.gains = gains_;
  judgement.rows = rows_;
  judgement.mean_rms = total_rms_ / static_cast<double>(rows_.size());
  if (!sensitivities_.empty()) {
    judgement.least_factor = std::ranges::min(sensitivities_);
    const auto middle = sensitivities_.begin() + std::ssize(sensitivities_) / 2;
    std::ranges::nth_element(sensitivities_, middle);
    judgement.result.sensitivity = *middle;
  }
  if (first_) {
    judgement.result.status = fails_on_finite_inputs_ ? SiteStatus::Diverges : SiteStatus::Inherits;
    judgement.finding = describe(*first_, method);
    judgement.finding->pattern = pattern_.finish();
    judgement.finding_row = first_->row;
    reports::add_breakdown(*judgement.result.detail, by_sequence());
    judgement.result.detail->sequences = detail_.sequences();
    return judgement;
  }
  if (2 * std::ranges::max(blind_rows_) > rows_.size())
    judgement.result.status = SiteStatus::Unjudged;
  if (largest_rms_) {
    judgement.largest_rms = describe(*largest_rms_, method);
    judgement.largest_rms->ratio = largest_rms_ratio_;
    judgement.largest_rms->wrong_rows = rows_past_rms_limit_;
    judgement.largest_rms->is_pooled = true;
    judgement.finding_row = largest_rms_->row;
  }
  return judgement;
}

}  // namespace lockstep
