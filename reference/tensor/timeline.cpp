#include "reference/tensor/timeline.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace lockstep {

void Timeline::append(const RowInfo& row) {
  std::vector<size_t>& live = live_rows_[row.sequence];
  depths_.push_back(live.size());
  previous_.push_back(live.empty() ? rows_.size() : live.back());
  cold_from_.push_back(INT32_MAX);
  followed_.push_back(false);
  if (!live.empty()) followed_[live.back()] = true;
  live.push_back(rows_.size());
  rows_.push_back(row);
  longest_ = std::max(longest_, live.size());
}

void Timeline::append_step(std::span<const Token> tokens) {
  const int32_t step = rows_.empty() ? 0 : rows_.back().step + 1;
  for (const Token token : tokens)
    append({token, static_cast<int32_t>(live_rows_[0].size()), step, 0});
}

void Timeline::append_run(const Timeline& later) {
  const int32_t first_step = rows_.empty() ? 0 : rows_.back().step + 1;
  const auto due = [&](const auto& events, int32_t after, int32_t step) {
    std::decay_t<decltype(events)> found;
    for (auto event : events) {
      if (event.step <= after || event.step > step) continue;
      event.step += first_step;
      found.push_back(event);
    }
    return found;
  };
  int32_t step = INT32_MIN;
  for (RowInfo row : later.rows_) {
    if (row.step != step) {
      for (const Quantization& event : due(later.quantizations_, step, row.step)) quantize(event);
      fork(due(later.forks_, step, row.step));
      for (const Rewind& event : due(later.rewinds_, step, row.step)) rewind(event);
    }
    step = row.step;
    row.step += first_step;
    append(row);
  }
}

std::optional<size_t> Timeline::start_in_the_middle() const {
  std::optional<size_t> start;
  std::map<int32_t, size_t> first_rows;  // by sequence
  for (size_t row = 0; row < rows_.size(); ++row) {
    const bool is_first = first_rows.try_emplace(rows_[row].sequence, row).second;
    const int64_t due = depths_[row] == 0 ? 0 : int64_t{rows_[previous_[row]].position} + 1;
    if (rows_[row].position == due) continue;
    constexpr int32_t farthest = 1 << 24;  // past any context, so such a position is garbage
    if (!is_first || depths_[row] > 0 || rows_[row].position < 0 || rows_[row].position > farthest)
      return std::nullopt;
    if (!start) start = row;
  }
  return start;
}

size_t Timeline::reach() const {
  size_t most = longest_;
  for (const RowInfo& row : rows_)
    most = std::max(most, static_cast<size_t>(std::max(row.position, 0)) + 1);
  return most;
}

void Timeline::rewind(const Rewind& rewind) {
  std::vector<size_t>& live = live_rows_[rewind.sequence];
  if (rewind.kept < 0 || static_cast<size_t>(rewind.kept) > live.size()) {
    throw Error("step {} rewinds sequence {} to {} tokens, but it has {}", rewind.step,
                rewind.sequence, rewind.kept, live.size());
  }
  live.resize(static_cast<size_t>(rewind.kept));
  rewinds_.push_back(rewind);
}

void Timeline::fork(std::span<const Fork> forks) {
  std::map<int32_t, std::vector<size_t>> taken;
  for (const Fork& fork : forks) {
    if (fork.kept < 0 || static_cast<size_t>(fork.kept) > length(fork.source)) {
      throw Error("step {} gives sequence {} the first {} tokens of sequence {}, which has {}",
                  fork.step, fork.sequence, fork.kept, fork.source, length(fork.source));
    }
    const std::vector<size_t>& source = live_rows_[fork.source];
    taken[fork.sequence].assign(source.begin(), source.begin() + fork.kept);
    forks_.push_back(fork);
  }
  for (auto& [sequence, rows] : taken) live_rows_[sequence] = std::move(rows);
}

void Timeline::quantize(const Quantization& event) {
  const std::vector<size_t>& live = live_rows_[event.sequence];
  if (event.begin < 0 || event.begin > event.end || static_cast<size_t>(event.end) > live.size()) {
    throw Error("step {} quantises positions {} to {} of sequence {}, which has {} tokens",
                event.step, event.begin, event.end, event.sequence, live.size());
  }
  for (auto depth = static_cast<size_t>(event.begin); depth < static_cast<size_t>(event.end);
       ++depth) {
    cold_from_[live[depth]] = std::min(cold_from_[live[depth]], event.step);
  }
  quantizations_.push_back(event);
}

void Timeline::repeat(size_t row) {
  depths_.push_back(size_t{depths_[row]});
  previous_.push_back(size_t{previous_[row]});
  cold_from_.push_back(int32_t{cold_from_[row]});
  followed_.push_back(false);
  rows_.push_back(RowInfo(rows_[row]));
  repeated_.push_back(row);
}

std::span<const size_t> Timeline::rows_of(int32_t sequence) const {
  const auto live = live_rows_.find(sequence);
  return live == live_rows_.end() ? std::span<const size_t>() : live->second;
}

std::vector<size_t> Timeline::step_sizes() const {
  std::vector<size_t> sizes;
  for (size_t row = 0; row < rows_.size(); ++row) {
    if (row == 0 || rows_[row].step != rows_[row - 1].step) sizes.push_back(0);
    ++sizes.back();
  }
  return sizes;
}

RowRange Timeline::step_of(size_t row) const {
  const auto all = std::span(rows_).first(unrepeated());
  const auto step = std::ranges::equal_range(all, rows_[row].step, {}, &RowInfo::step);
  return {static_cast<size_t>(step.begin() - all.begin()),
          static_cast<size_t>(step.end() - all.begin())};
}

std::vector<size_t> Timeline::step_mates(size_t row) const {
  std::vector<size_t> mates;
  const RowRange step = step_of(row);
  for (size_t mate = step.begin; mate < step.end; ++mate) {
    if (rows_[mate].sequence == rows_[row].sequence) mates.push_back(mate);
  }
  return mates;
}

std::vector<size_t> Timeline::history(size_t row) const {
  std::vector<size_t> rows(depths_[row] + 1);
  for (size_t depth = rows.size(); depth-- > 0; row = previous_[row]) rows[depth] = row;
  return rows;
}

}  // namespace lockstep
