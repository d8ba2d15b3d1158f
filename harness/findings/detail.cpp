#include "harness/findings/detail.hpp"

#include <numeric>

#include "base/dense_math.hpp"
#include "harness/numerics/noise.hpp"
#include "reports/levels.hpp"

namespace lockstep {
namespace {

constexpr size_t most_worst_values = 5;
constexpr size_t picture_size = 64;
constexpr size_t most_pictures = 4;

LOCKSTEP_FOR_EACH_CPU void to_probabilities(std::span<double> scores) {
  const double highest = std::ranges::max(scores);
  double* values = scores.data();
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (size_t i = 0; i < scores.size(); ++i) {
    values[i] = dense_exp(values[i] - highest);
    total += values[i];
  }
  for (double& value : scores) value /= total;
}

}  // namespace

DetailCollector::DetailCollector(Site site, reference::RowShape shape, const Timeline& timeline)
    : site_(site),
      shape_(shape),
      timeline_(timeline),
      detail_{shape.heads, reports::bins_for(timeline.size()), {}, {}, {}},
      ratios_(std::max<size_t>(shape.heads, 1) * detail_.bins, -1),
      picture_rows_(std::min(timeline.size(), picture_size)),
      picture_keys_(std::min(shape.width, picture_size)),
      expected_(site.layout() == SiteLayout::Keys ? shape.heads * picture_rows_ * picture_keys_
                                                  : 0),
      actual_(expected_) {}

void DetailCollector::add_cell(size_t row, const reports::WorstValue& worst) {
  double& ratio = ratios_[worst.head * detail_.bins + row * detail_.bins / timeline_.size()];
  ratio = std::max(ratio, worst.ratio);
  std::vector<reports::WorstValue>& list = detail_.worst;
  if (worst.ratio == 0 || (list.size() == most_worst_values && worst.ratio <= list.back().ratio))
    return;
  list.insert(
      std::ranges::upper_bound(list, worst.ratio, std::greater(), &reports::WorstValue::ratio),
      worst);
  list.resize(std::min(list.size(), most_worst_values));
}

AttentionLines DetailCollector::draw(size_t row, std::span<const double> expected,
                                     std::span<const double> actual,
                                     std::span<const double> limits) const {
  if (expected_.empty()) return {};
  return {draw_side(row, expected, limits), draw_side(row, actual, limits)};
}

// Scores are drawn as the probabilities that they would give.
std::vector<double> DetailCollector::draw_side(size_t row, std::span<const double> values,
                                               std::span<const double> limits) const {
  std::vector<double> lines(shape_.heads * picture_keys_);
  const bool are_scores = site_.name == sites::attn_scores;
  const size_t keys = are_scores ? std::min(timeline_.depth(row) + 1, shape_.width) : shape_.width;
  std::vector<double> shown(keys);
  for (size_t head = 0; head < shape_.heads; ++head) {
    for (size_t key = 0, i = head * shape_.width; key < keys; ++key, ++i)
      shown[key] = are_scores && limits[i] == not_judged ? -INFINITY : values[i];
    if (are_scores) to_probabilities(shown);
    for (size_t column = 0, key = 0; key < keys; ++column) {
      const size_t end =
          std::min(keys, ((column + 1) * shape_.width + picture_keys_ - 1) / picture_keys_);
      double sum = 0;
      for (; key < end; ++key) sum += shown[key];
      lines[head * picture_keys_ + column] = sum;
    }
  }
  return lines;
}

void DetailCollector::add_attention(size_t row, const AttentionLines& lines) {
  const double share = static_cast<double>(picture_rows_) / static_cast<double>(timeline_.size());
  for (size_t head = 0; head < shape_.heads && !lines.expected.empty(); ++head) {
    const size_t line =
        (head * picture_rows_ + row * picture_rows_ / timeline_.size()) * picture_keys_;
    for (size_t column = 0; column < picture_keys_; ++column) {
      expected_[line + column] += share * lines.expected[head * picture_keys_ + column];
      actual_[line + column] += share * lines.actual[head * picture_keys_ + column];
    }
  }
}

std::vector<int32_t> DetailCollector::sequences() const {
  const size_t rows = timeline_.size();
  if (std::ranges::adjacent_find(timeline_.rows(), std::not_equal_to(), &RowInfo::sequence) ==
      timeline_.rows().end())
    return {};
  std::vector<int32_t> sequences(detail_.bins);
  for (size_t bin = 0; bin < detail_.bins; ++bin)
    sequences[bin] = timeline_[(bin * rows + detail_.bins - 1) / detail_.bins].sequence;
  return sequences;
}

reports::SiteDetail DetailCollector::finish() const {
  reports::SiteDetail detail = detail_;
  for (const double ratio : ratios_) detail.levels += reports::level_of_ratio(ratio);
  if (expected_.empty()) return detail;

  const auto worst_of = [&](size_t head) {
    return std::ranges::max(std::span(ratios_).subspan(head * detail.bins, detail.bins));
  };
  std::vector<size_t> heads(shape_.heads);
  std::iota(heads.begin(), heads.end(), 0);
  std::ranges::stable_sort(heads, std::greater(), worst_of);
  for (const size_t head : heads) {
    if (!detail.pictures.empty() &&
        (detail.pictures.size() == most_pictures || worst_of(head) <= 1))
      break;
    reports::AttentionPicture picture{head, picture_rows_, picture_keys_, {}, {}, shape_.width};
    const size_t size = picture_rows_ * picture_keys_;
    for (size_t i = head * size; i < (head + 1) * size; ++i) {
      picture.expected += reports::level_of_probability(expected_[i]);
      picture.actual += reports::level_of_probability(actual_[i]);
    }
    detail.pictures.push_back(std::move(picture));
  }
  return detail;
}

}  // namespace lockstep
