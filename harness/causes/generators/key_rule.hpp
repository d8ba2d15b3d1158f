#pragma once

#include "harness/causes/generators/orders.hpp"

// Ways in which attention may read other keys than it should. A slot is a place in a sequence's
// cache, and is meant to hold the token at that position.
namespace lockstep::generators {

inline bool is_causal_attention(const reference::Node& node) {
  return reference::reads_cache(node.op) &&
         reference::reads_of(node.op, 2) == reference::Reads::EarlierRowsToo;
}

// What happens in some slots.
struct KeySource {
  enum class Kind { Missing, Added, Zeroed, Replaced };

  Kind kind = Kind::Missing;
  bool keys = true;  // whether they, and the values, are zeroed or replaced
  bool values = true;
  // Where those that are added or put in their place come from.
  ptrdiff_t shift = 0;                     // of the position, going round at the end of the cache
  size_t sequences_on = 0;                 // in the order in which the run has them, going round
  const Shuffle* shuffle = nullptr;        // of the slots
  const reference::Node* layer = nullptr;  // another layer's attention
};

// An end of a range of slots, as an offset from a place that may move with the row.
struct RangeEnd {
  // The shares are of the cache.
  enum class From { Start, OwnSlot, StepStart, StepEnd, Half, Quarter, ThreeQuarters };
  static constexpr size_t kinds = 7;

  From from = From::Start;
  ptrdiff_t offset = 0;
};

struct KeyRule;

// The cache of one row's sequence, and where a source puts other keys into it.
class SlotsOfRow {
 public:
  SlotsOfRow(const reference::Node& node, const Timeline& timeline, const KeySource& source,
             size_t row);

  size_t size() const { return size_; }
  ptrdiff_t place_of(RangeEnd::From from) const { return places_[static_cast<size_t>(from)]; }
  RowRange range_of(const KeyRule& rule) const;

  // The row whose key is meant to be read there, if any.
  std::optional<size_t> meant(size_t slot) const;
  // Whether that key is still read if the slot is within the range.
  bool keeps_meant() const { return source_.kind == KeySource::Kind::Added; }
  // The row of the key that is then read in its place, or beside it.
  std::optional<size_t> other(size_t slot) const;

 private:
  KeySource source_;
  std::vector<size_t> own_;     // to the end of the step
  std::vector<size_t> others_;  // the same, of the source's sequence
  RowRange visible_;
  size_t size_;
  std::array<ptrdiff_t, RangeEnd::kinds> places_ = {};
};

struct KeyRule {
  KeySource source;
  RangeEnd first;
  RangeEnd end;
  bool is_only_in_cache = false;  // the keys of a row's own step are read as they should be

  // `example` is a wrong row, by which it is put into words.
  Hypothesis as_hypothesis(const Suspect& suspect, size_t example) const;
};

// The sequences that have rows up to the end of a row's step.
std::vector<int32_t> sequences_up_to(const Timeline& timeline, size_t row);

// Adds a key to the runs of a picture.
void extend(std::vector<reports::KeyRun>& runs, const RowInfo& key, std::optional<int> layer = {},
            bool is_zeroed = false);

}  // namespace lockstep::generators
