#pragma once

#include <algorithm>
#include <vector>

#include "reference/tensor/matrix.hpp"

namespace lockstep {

// Some of a run's rows, as runs of consecutive ones.
class RowSet {
 public:
  RowSet() = default;
  explicit RowSet(RowRange range) { add(range); }

  // The rows below `end` that pass a test.
  template <typename Test>
  static RowSet where(size_t end, const Test& test) {
    RowSet rows;
    for (size_t row = 0; row < end; ++row) {
      if (test(row)) rows.add(row);
    }
    return rows;
  }

  // In rising order.
  void add(RowRange range) {
    if (range.size() == 0) return;
    if (runs_.empty() || runs_.back().end != range.begin) runs_.push_back(range);
    runs_.back().end = range.end;
  }
  void add(size_t row) { add({row, row + 1}); }

  const std::vector<RowRange>& runs() const { return runs_; }
  // From the first row to the last. There must be one.
  RowRange hull() const { return {runs_.front().begin, runs_.back().end}; }
  bool empty() const { return runs_.empty(); }
  size_t size() const { return count_before(empty() ? 0 : runs_.back().end); }

  size_t count_before(size_t row) const {
    size_t count = 0;
    for (const RowRange run : runs_) count += std::clamp(row, run.begin, run.end) - run.begin;
    return count;
  }

  bool contains(RowRange range) const {
    return count_before(range.end) - count_before(range.begin) == range.size();
  }
  bool contains(size_t row) const { return contains({row, row + 1}); }
  bool contains(const RowSet& other) const { return intersect(other).size() == other.size(); }

  void mark_in(std::vector<bool>& flags) const {
    for (const RowRange run : runs_) {
      for (size_t row = run.begin; row < run.end; ++row) flags[row] = true;
    }
  }

  RowSet intersect(const RowSet& other) const {
    RowSet common;
    for (const RowRange mine : runs_) {
      for (const RowRange theirs : other.runs_) {
        const RowRange both{std::max(mine.begin, theirs.begin), std::min(mine.end, theirs.end)};
        if (both.begin < both.end) common.add(both);
      }
    }
    return common;
  }

  RowSet without(const RowSet& other) const {
    RowSet rest;
    auto theirs = other.runs_.begin();
    for (RowRange mine : runs_) {
      for (; theirs != other.runs_.end() && theirs->begin < mine.end; ++theirs) {
        if (theirs->begin > mine.begin) rest.add({mine.begin, theirs->begin});
        mine.begin = std::clamp(theirs->end, mine.begin, mine.end);
        if (theirs->end > mine.end) break;
      }
      rest.add(mine);
    }
    return rest;
  }

  RowSet with(const RowSet& other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    const RowSet all({0, std::max(hull().end, other.hull().end)});
    return all.without(all.without(*this).without(other));
  }

  // The most values in a part that stays small in memory, and in one that stays in a core's cache.
  static constexpr size_t large_part = size_t{1} << 23;
  static constexpr size_t small_part = size_t{1} << 15;

  // The runs, cut into parts of rows of `cols` values.
  std::vector<RowRange> parts(size_t cols, size_t most_values = large_part) const {
    const size_t most = rows_per_part(cols, most_values);
    std::vector<RowRange> parts;
    for (const RowRange run : runs_) {
      for (size_t first = run.begin; first < run.end; first += most) {
        parts.push_back({first, std::min(first + most, run.end)});
      }
    }
    return parts;
  }

  static size_t rows_per_part(size_t cols, size_t most_values = large_part) {
    return std::max<size_t>(1, most_values / std::max<size_t>(cols, 1));
  }

 private:
  std::vector<RowRange> runs_;
};

}  // namespace lockstep
