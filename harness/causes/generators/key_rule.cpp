#include "harness/causes/generators/key_rule.hpp"

#include <fmt/format.h>

#include "harness/causes/generators/row_moves.hpp"

namespace lockstep::generators {
namespace {

using Kind = KeySource::Kind;

struct KeyRead {
  size_t row;  // that it comes from
  std::optional<size_t> meant;
  bool is_other;
};

std::vector<KeyRead> keys_read(const KeyRule& rule, const reference::Node& node,
                               const Timeline& timeline, size_t row) {
  const SlotsOfRow slots(node, timeline, rule.source, row);
  const RowRange range = slots.range_of(rule);
  std::vector<KeyRead> read;
  for (size_t slot = 0; slot < slots.size(); ++slot) {
    const bool is_within = slot >= range.begin && slot < range.end;
    const auto meant = slots.meant(slot);
    if (meant && (!is_within || slots.keeps_meant())) read.push_back({*meant, meant, false});
    if (const auto other = is_within ? slots.other(slot) : std::nullopt)
      read.push_back({*other, meant, true});
  }
  return read;
}

// The other keys become further rows of K and V, at which the mask then points.
void apply_rule(const KeyRule& rule, Trial& trial) {
  const KeySource& source = rule.source;
  const size_t zeros = std::max(trial.inputs[1]->rows.end, trial.inputs[2]->rows.end);
  std::map<std::pair<size_t, size_t>, size_t> added;  // by the rows of the key and of the value
  trial.change_mask([&](size_t row, std::vector<size_t>& keys) {
    keys.clear();
    for (const auto& [from, meant, is_other] : keys_read(rule, trial.node, trial.timeline, row)) {
      const std::pair rows{source.keys ? from : meant.value_or(from),
                           source.values ? from : meant.value_or(from)};
      keys.push_back(is_other ? added.try_emplace(rows, zeros + 1 + added.size()).first->second
                              : from);
    }
    if (keys.empty()) keys.push_back(zeros);
  });
  for (const size_t input : {1, 2}) {
    const bool is_changed = input == 1 ? source.keys : source.values;
    const auto with_rows_of = [&](const Matrix& from, const Matrix& own) {
      Matrix all({0, zeros + 1 + added.size()}, own.cols);
      std::ranges::copy(own.values, all.values.begin());
      for (const auto& [rows, place] : added) {
        if (!is_changed || source.kind != Kind::Zeroed)
          std::ranges::copy(from[input == 1 ? rows.first : rows.second], all[place].begin());
      }
      return all;
    };
    const Matrix& own = *trial.inputs[input];
    trial.rearrange(input, [&](const Matrix& values) { return with_rows_of(values, values); });
    if (is_changed && source.layer != nullptr)
      trial.replace(input, with_rows_of(trial.read(source.layer->inputs[input], own.rows), own));
  }
}

reports::KeysOfRow picture_of(const KeyRule& rule, const reference::Node& node,
                              const Timeline& timeline, size_t row) {
  reports::KeysOfRow keys{timeline[row].sequence, timeline[row].position, {}, {}};
  for (const KeyRead& key : keys_read({}, node, timeline, row))
    extend(keys.meant, timeline[key.row]);
  const reference::Node* layer = rule.source.layer;
  for (const auto& [from, meant, is_other] : keys_read(rule, node, timeline, row)) {
    extend(keys.read, timeline[from],
           is_other && layer != nullptr ? std::optional(layer->site.layer) : std::nullopt,
           is_other && rule.source.kind == Kind::Zeroed);
  }
  return keys;
}

std::string positions_in_words(const std::vector<reports::KeyRun>& runs) {
  std::string words;
  for (const reports::KeyRun& run : runs) {
    words += (words.empty() ? "" : " and ") +
             in_words({static_cast<size_t>(run.first), static_cast<size_t>(run.last) + 1});
  }
  return fmt::format("position{} {}", runs.size() == 1 && runs[0].first == runs[0].last ? "" : "s",
                     words);
}

std::string rule_in_words(const KeyRule& rule, const Suspect& suspect, size_t row) {
  const KeySource& source = rule.source;
  const SlotsOfRow slots(suspect.node, suspect.timeline, source, row);
  const RowRange range = slots.range_of(rule);
  std::vector<reports::KeyRun> meant;
  std::vector<reports::KeyRun> others;
  for (size_t slot = range.begin; slot < range.end; ++slot) {
    if (const auto key = slots.meant(slot)) extend(meant, suspect.timeline[*key]);
    if (const auto key = slots.other(slot)) extend(others, suspect.timeline[*key]);
  }
  const std::string_view parts = source.keys == source.values ? "keys and values"
                                 : source.keys                ? "keys"
                                                              : "values";
  std::string from = positions_in_words(others);
  if (source.sequences_on > 0 && !others.empty())
    from += fmt::format(" of sequence {}", others[0].sequence);
  if (source.shuffle != nullptr) from = fmt::format("the cache's slots {}", source.shuffle->words);
  if (source.layer != nullptr) from += fmt::format(" of layer {}", source.layer->site.layer);
  std::string words;
  switch (source.kind) {
    case Kind::Missing: words = fmt::format("nothing from {}", positions_in_words(meant)); break;
    case Kind::Added: words = fmt::format("also {}", from); break;
    case Kind::Zeroed:
      words = fmt::format("zeros for the {} of {}", parts, positions_in_words(meant));
      break;
    case Kind::Replaced:
      words = fmt::format("the {} of {} in place of {}", parts, from, positions_in_words(meant));
      break;
  }
  if (rule.is_only_in_cache) words += ", once they are cached";
  const bool is_fixed =
      rule.first.from == RangeEnd::From::Start && rule.end.from == RangeEnd::From::Start;
  return is_fixed ? words
                  : fmt::format("at position {}, {}", suspect.timeline[row].position, words);
}

}  // namespace

SlotsOfRow::SlotsOfRow(const reference::Node& node, const Timeline& timeline,
                       const KeySource& source, size_t row)
    : source_(source) {
  const std::vector<size_t> mates = timeline.step_mates(row);
  others_ = own_ = timeline.history(mates.back());
  if (source.sequences_on > 0) {
    const std::vector<int32_t> all = sequences_up_to(timeline, row);
    const auto place =
        static_cast<size_t>(std::ranges::find(all, timeline[row].sequence) - all.begin());
    others_ = timeline.history(
        latest_row_of(all[(place + source.sequences_on) % all.size()], timeline, row).value());
  }
  size_ = source.kind == Kind::Added ? std::max(own_.size(), others_.size()) : own_.size();
  const reference::Call call{timeline, {}, {}};
  visible_ = {visible_keys(*reference::attention_shape(node.op), call, row).first_column,
              timeline.depth(row) + 1};
  places_ = {0,
             static_cast<ptrdiff_t>(timeline.depth(row)),
             static_cast<ptrdiff_t>(timeline.depth(mates.front())),
             std::ssize(own_),
             std::ssize(own_) / 2,
             std::ssize(own_) / 4,
             std::ssize(own_) * 3 / 4};
}

RowRange SlotsOfRow::range_of(const KeyRule& rule) const {
  const ptrdiff_t last =
      rule.is_only_in_cache ? place_of(RangeEnd::From::StepStart) : static_cast<ptrdiff_t>(size_);
  const auto slot_at = [&](RangeEnd one) {
    return static_cast<size_t>(std::clamp(place_of(one.from) + one.offset, ptrdiff_t{0}, last));
  };
  return {slot_at(rule.first), std::max(slot_at(rule.first), slot_at(rule.end))};
}

std::optional<size_t> SlotsOfRow::meant(size_t slot) const {
  return slot >= visible_.begin && slot < visible_.end ? std::optional(own_[slot]) : std::nullopt;
}

std::optional<size_t> SlotsOfRow::other(size_t slot) const {
  if (source_.kind == Kind::Added) {
    return slot < others_.size() && others_[slot] != meant(slot) ? std::optional(others_[slot])
                                                                 : std::nullopt;
  }
  if (source_.kind == Kind::Missing || !meant(slot)) return std::nullopt;
  if (source_.shuffle != nullptr) return others_[source_.shuffle->source_of(slot, others_.size())];
  const ptrdiff_t count = std::ssize(others_);
  return others_[static_cast<size_t>(
      ((static_cast<ptrdiff_t>(slot) + source_.shift) % count + count) % count)];
}

Hypothesis KeyRule::as_hypothesis(const Suspect& suspect, size_t example) const {
  Hypothesis made = suspect.make("wrong-keys", rule_in_words(*this, suspect, example),
                                 std::bind_front(apply_rule, *this));
  made.key = fmt::format(
      "{} {} {} {} {} {} {} {} {} {} {}", static_cast<int>(source.kind), source.keys, source.values,
      source.shuffle != nullptr ? std::string(source.shuffle->words) : std::to_string(source.shift),
      source.sequences_on, source.layer != nullptr, static_cast<int>(first.from), first.offset,
      static_cast<int>(end.from), end.offset, is_only_in_cache);
  made.odds = 0.9;  // to read no key at all is rather to write no output
  made.keys_of =
      std::bind_front(picture_of, *this, std::cref(suspect.node), std::cref(suspect.timeline));
  if (source.layer != nullptr) return made;
  made.add_again = [rule = *this](Suspect& other) {
    if (is_causal_attention(other.node)) other.add(rule.as_hypothesis(other, other.rows.begin));
  };
  return made;
}

std::vector<int32_t> sequences_up_to(const Timeline& timeline, size_t row) {
  std::set<int32_t> all;
  for (size_t other = timeline.step_of(row).end; other-- > 0;) all.insert(timeline[other].sequence);
  return {all.begin(), all.end()};
}

void extend(std::vector<reports::KeyRun>& runs, const RowInfo& key, std::optional<int> layer,
            bool is_zeroed) {
  const bool goes_on = !runs.empty() && runs.back().sequence == key.sequence &&
                       runs.back().last + 1 == key.position && runs.back().layer == layer &&
                       runs.back().is_zeroed == is_zeroed;
  if (!goes_on) runs.push_back({key.sequence, key.position, key.position, layer, is_zeroed});
  runs.back().last = key.position;
}

}  // namespace lockstep::generators
