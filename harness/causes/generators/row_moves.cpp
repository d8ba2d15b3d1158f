#include "harness/causes/generators/row_moves.hpp"

namespace lockstep::generators {
namespace {

using Source = std::optional<size_t>;

// Pick(place, count) gives another place among `count`.
using Pick = size_t (*)(size_t place, size_t count);

size_t before(size_t place, size_t count) { return (place + count - 1) % count; }
size_t after(size_t place, size_t count) { return (place + 1) % count; }
size_t mirrored(size_t place, size_t count) { return count - 1 - place; }
size_t partner(size_t place, size_t count) { return std::min(place ^ 1U, count - 1); }
size_t first(size_t /*place*/, size_t /*count*/) { return 0; }
size_t last(size_t /*place*/, size_t count) { return count - 1; }
size_t before_or_own(size_t place, size_t /*count*/) { return std::max<size_t>(place, 1) - 1; }

template <typename Value>
size_t place_in(const std::vector<Value>& all, Value value) {
  return static_cast<size_t>(std::ranges::find(all, value) - all.begin());
}

template <Pick Other>
Source in_its_step(const Timeline& timeline, size_t row) {
  const std::vector<size_t> mates = timeline.step_mates(row);
  return mates[Other(place_in(mates, row), mates.size())];
}

// As far from the end of the step as the row is.
template <Pick Other>
Source of_another_sequence(const Timeline& timeline, size_t row) {
  const std::vector<int32_t> all = sequences_in_step(timeline, row);
  const int32_t other = all[Other(place_in(all, timeline[row].sequence), all.size())];
  const std::vector<size_t> own = timeline.step_mates(row);
  const std::vector<size_t> theirs =
      timeline.step_mates(latest_row_of(other, timeline, row).value());
  return theirs[theirs.size() - std::min(theirs.size(), own.size() - place_in(own, row))];
}

Source furthest_on(const Timeline& timeline, size_t row) {
  const RowRange step = timeline.step_of(row);
  for (size_t other = step.begin; other < step.end; ++other) {
    if (timeline[other].position > timeline[row].position) row = other;
  }
  return row;
}

Source token_before(const Timeline& timeline, size_t row) {
  return timeline.previous(row).value_or(row);
}

Source padded_shift(const Timeline& timeline, size_t row) {
  const Source source = timeline.previous(row);
  return source && timeline[*source].step == timeline[row].step ? source : std::nullopt;
}

Source end_of_step_before(const Timeline& timeline, size_t row) {
  return timeline.previous(timeline.step_mates(row).front()).value_or(row);
}

constexpr auto all_moves = std::to_array<RowMove>({
    {"the token before", token_before},
    {"the row before in its step, going round", in_its_step<before>},
    {"the row before in its step", in_its_step<before_or_own>},
    {"the row before in its step, or zeros", padded_shift},
    {"the row after in its step, going round", in_its_step<after>},
    {"its step's rows in reverse", in_its_step<mirrored>},
    {"its step's rows swapped in pairs", in_its_step<partner>},
    {"the first row of its step", in_its_step<first>},
    {"the last row of its step", in_its_step<last>},
    {"the last row of the step before", end_of_step_before},
    {"the sequence before in its step", of_another_sequence<before>},
    {"the sequence after in its step", of_another_sequence<after>},
    {"the first sequence of its step", of_another_sequence<first>},
    {"the last sequence of its step", of_another_sequence<last>},
    {"the row of its step that is furthest on", furthest_on},
});

}  // namespace

void RowMove::apply(const Timeline& timeline, const std::function<Matrix(RowRange)>& read,
                    Matrix& values) const {
  const Matrix before = values;
  for (size_t row = values.rows.begin; row < values.rows.end; ++row) {
    const Source source = source_of(timeline, row);
    if (!source) {
      std::ranges::fill(values[row], 0);
    } else if (*source >= before.rows.begin && *source < before.rows.end) {
      std::ranges::copy(before[*source], values[row].begin());
    } else {
      std::ranges::copy(read({*source, *source + 1}).values, values[row].begin());
    }
  }
}

std::vector<RowMove> row_moves(const Suspect& suspect) {
  std::vector<RowMove> moves;
  for (const RowMove& move : all_moves) {
    bool moves_a_row = false;
    for (size_t row = suspect.rows.begin; row < suspect.rows.end && !moves_a_row; ++row)
      moves_a_row = move.source_of(suspect.timeline, row) != row;
    if (moves_a_row) moves.push_back(move);
  }
  return moves;
}

std::vector<int32_t> sequences_in_step(const Timeline& timeline, size_t row) {
  std::vector<int32_t> all;
  const RowRange step = timeline.step_of(row);
  for (size_t mate = step.begin; mate < step.end; ++mate) {
    if (std::ranges::count(all, timeline[mate].sequence) == 0)
      all.push_back(timeline[mate].sequence);
  }
  return all;
}

std::optional<size_t> latest_row_of(int32_t sequence, const Timeline& timeline, size_t row) {
  for (size_t other = timeline.step_of(row).end; other-- > 0;) {
    if (timeline[other].sequence == sequence) return other;
  }
  return std::nullopt;
}

}  // namespace lockstep::generators
