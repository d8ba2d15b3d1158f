#include "harness/findings/by_axis.hpp"

#include <set>

#include "harness/findings/cell.hpp"
#include "reports/levels.hpp"

namespace lockstep {
namespace {

using reference::WholeShape;

// Calls use(axis, place) for each axis of a row, from the last one on.
template <typename Use>
void unravel(const WholeShape& shape, size_t column, const Use& use) {
  for (size_t axis = shape.sizes.size(); axis-- > 0;) {
    if (axis == shape.row_axis) continue;
    use(axis, column % shape.sizes[axis]);
    column /= shape.sizes[axis];
  }
}

reports::AxisPattern pattern_along(const std::vector<bool>& is_wrong) {
  reports::AxisPattern axis;
  axis.size = is_wrong.size();
  std::vector<reports::Stretch>& stretches = axis.stretches;
  for (size_t place = 0; place < axis.size; ++place) {
    if (!is_wrong[place]) continue;
    if (place == 0 || !is_wrong[place - 1]) stretches.push_back({place, place});
    stretches.back().last = place;
    ++axis.count;
  }
  if (stretches.empty()) return axis;
  axis.range = {stretches.front().first, stretches.back().last};
  if (stretches.size() < 3) return axis;
  const size_t period = stretches[1].first - stretches[0].first;
  const size_t run = stretches[0].last + 1 - stretches[0].first;
  for (size_t place = axis.range.first; place <= axis.range.last; ++place) {
    if (is_wrong[place] != ((place - axis.range.first) % period < run)) return axis;
  }
  axis.period = period;
  axis.run = run;
  return axis;
}

}  // namespace

std::vector<double> ratios_by_lane(std::span<const double> expected, std::span<const double> actual,
                                   std::span<const double> limits, size_t lane, double factor) {
  std::vector<double> ratios;
  for (size_t first = 0; first < expected.size(); first += lane) {
    ratios.push_back(compare_elements(expected.subspan(first, lane), actual.subspan(first, lane),
                                      limits.subspan(first, lane), factor)
                         .ratio);
  }
  return ratios;
}

void place_by_axes(const reference::TensorType& type, std::span<const double> lane_ratios,
                   reports::Finding& finding) {
  if (!type.whole) return;
  const WholeShape& shape = *type.whole;
  const size_t width = type.row().width;
  std::vector<size_t>& index = finding.index.emplace(shape.sizes.size());
  unravel(shape, finding.head * width + finding.column,
          [&](size_t axis, size_t place) { index[axis] = place; });
  if (shape.row_axis) index[*shape.row_axis] = static_cast<size_t>(finding.position);
  finding.axes = shape.names;
  if (const size_t rank = shape.sizes.size();
      !lane_ratios.empty() && (rank == 2 || rank == 3) && shape.names[rank - 2] != "token") {
    const size_t places = shape.sizes[rank - 2];
    for (const double ratio : lane_ratios.subspan(rank == 3 ? index[0] * places : 0, places))
      finding.levels += reports::level_of_ratio(ratio);
  }
  std::set<size_t> heads{index.back() / std::max<size_t>(shape.head_width, 1)};

  if (auto& pattern = finding.pattern) {
    std::vector<std::vector<bool>> is_wrong;
    is_wrong.reserve(shape.sizes.size());
    for (const size_t size : shape.sizes) is_wrong.emplace_back(size);
    const auto mark = [&](size_t axis, size_t place) { is_wrong[axis].at(place) = true; };
    for (const size_t head : finding.heads) unravel(shape, head * width + finding.column, mark);
    for (const auto [first, last] : pattern->columns) {
      for (size_t column = first; column <= last; ++column)
        unravel(shape, finding.head * width + column, mark);
    }
    for (const auto [first, last] : pattern->positions) {
      for (size_t row = first; shape.row_axis && row <= last; ++row) mark(*shape.row_axis, row);
    }
    for (const std::vector<bool>& places : is_wrong) pattern->axes.push_back(pattern_along(places));
    for (size_t column = 0; shape.head_width > 0 && column < shape.sizes.back(); ++column) {
      if (is_wrong.back()[column]) heads.insert(column / shape.head_width);
    }
    pattern->positions.clear();
    pattern->columns.clear();
    pattern->phase.clear();
  }
  finding.heads.clear();
  finding.head_count = 0;
  if (shape.head_width == 0) return;
  finding.heads.assign(heads.begin(), heads.end());
  finding.head_count = shape.sizes.back() / shape.head_width;
  finding.head = index.back() / shape.head_width;
}

}  // namespace lockstep
