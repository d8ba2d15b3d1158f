#include "harness/judge/detail.hpp"

#include <numeric>

#include "harness/judge/noise.hpp"
#include "reports/levels.hpp"

namespace lockstep {
namespace {

constexpr size_t most_worst_values = 5;
constexpr size_t picture_size = 64;
constexpr size_t most_pictures = 4;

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

void DetailCollector::add_attention(size_t row, std::span<const double> expected,
                                    std::span<const double> actual,
                                    std::span<const double> limits) {
  for (size_t head = 0; head < shape_.heads && !expected_.empty(); ++head) {
    const auto of = [&](std::span<const double> values) {
      return values.subspan(head * shape_.width, shape_.width);
    };
    draw(expected_, row, head, of(expected), of(limits));
    draw(actual_, row, head, of(actual), of(limits));
  }
}

// Scores are drawn as the probabilities that they would give.
void DetailCollector::draw(std::vector<double>& picture, size_t row, size_t head,
                           std::span<const double> values, std::span<const double> limits) const {
  std::vector<double> shown(values.begin(), values.end());
  if (site_.kind == SiteKind::AttnScores) {
    for (size_t key = 0; key < shown.size(); ++key) {
      if (key > timeline_.depth(row) || limits[key] == not_judged) shown[key] = -INFINITY;
    }
    shown = reference::softmax(shown);
  }
  const double share = static_cast<double>(picture_rows_) / static_cast<double>(timeline_.size());
  const size_t line =
      (head * picture_rows_ + row * picture_rows_ / timeline_.size()) * picture_keys_;
  for (size_t key = 0; key < shown.size(); ++key)
    picture[line + key * picture_keys_ / shown.size()] += share * shown[key];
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
    reports::AttentionPicture picture{head, picture_rows_, picture_keys_, {}, {}};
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
