#pragma once

#include <map>

#include "reports/verdict.hpp"

namespace lockstep {

// Sums up a site's rows by group, such as by sequence. A row may be in several groups.
class GroupTally {
 public:
  // `ratio` is the worst of one row, or of the group's share of it.
  void add(int64_t id, double ratio) {
    reports::GroupResult& group = groups_[id];
    group.id = id;
    ++group.rows;
    group.wrong_rows += ratio > 1 ? 1 : 0;
    group.ratio = std::max(group.ratio, ratio);
  }

  reports::Breakdown finish(std::string by) const {
    reports::Breakdown breakdown{std::move(by), {}};
    for (const auto& [id, group] : groups_) breakdown.groups.push_back(group);
    return breakdown;
  }

 private:
  std::map<int64_t, reports::GroupResult> groups_;
};

}  // namespace lockstep
