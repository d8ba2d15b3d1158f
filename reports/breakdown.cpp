#include "reports/breakdown.hpp"

#include <algorithm>
#include <functional>

namespace lockstep::reports {

void keep_worst(Breakdown& breakdown, size_t most) {
  std::vector<GroupResult>& groups = breakdown.groups;
  if (groups.size() > most) {
    std::ranges::stable_sort(groups, std::greater(), [](const GroupResult& group) {
      return std::pair(static_cast<double>(group.wrong_rows) / static_cast<double>(group.rows),
                       group.ratio);
    });
    breakdown.left_out += groups.size() - most;
    groups.resize(most);
  }
  std::ranges::sort(groups, {}, &GroupResult::id);
}

void add_breakdown(SiteDetail& detail, Breakdown breakdown) {
  constexpr size_t most_groups = 512;  // as many as a map has columns
  if (breakdown.groups.size() < 2) return;
  keep_worst(breakdown, most_groups);
  detail.breakdowns.push_back(std::move(breakdown));
}

}  // namespace lockstep::reports
