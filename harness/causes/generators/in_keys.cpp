// Which keys did attention read? The range is found on one row for each source. The best few are
// then made rules for all rows, by tying each end to the start of the cache, the row or its step.

#include "harness/causes/generators/best_range.hpp"
#include "harness/causes/generators/generators.hpp"
#include "harness/causes/generators/key_sums.hpp"
#include "harness/numerics/noise.hpp"

namespace lockstep::generators {
namespace {

using Kind = KeySource::Kind;

std::vector<const reference::Node*> other_layers(const Suspect& suspect, size_t most) {
  const auto cols_of = [&](size_t node) { return suspect.graph[node].type.row().cols(); };
  const reference::Node& own = suspect.node;
  std::vector<const reference::Node*> layers;
  for (const reference::Node& node : suspect.graph) {
    if (&node != &own && is_causal_attention(node) && node.stream == own.stream &&
        cols_of(node.inputs[1]) == cols_of(own.inputs[1]) &&
        cols_of(node.inputs[2]) == cols_of(own.inputs[2]) && suspect.is_at_hand(node.inputs[1]) &&
        suspect.is_at_hand(node.inputs[2]))
      layers.push_back(&node);
  }
  std::ranges::stable_sort(layers, {}, [&](const reference::Node* node) {
    return node->site.layer == 0 ? 0 : std::abs(node->site.layer - own.site.layer);
  });
  layers.resize(std::min(layers.size(), most));
  return layers;
}

// Every small shift, and beyond those the multiples of a page.
std::set<ptrdiff_t> shifts_within(size_t slots, size_t most) {
  std::set<ptrdiff_t> shifts;
  size_t page = 1;
  while (2 * slots > most * page) page *= 2;
  for (size_t size = 1; size < slots; ++size) {
    if (size <= most / 4 || size % page == 0)
      shifts.insert({static_cast<ptrdiff_t>(size), -static_cast<ptrdiff_t>(size)});
  }
  return shifts;
}

// The likeliest first, since the work may run out.
std::vector<KeySource> sources_for(const Suspect& suspect, size_t row) {
  const bool is_quick = suspect.is_the_failing_site();
  const Timeline& timeline = suspect.timeline;
  std::vector<KeySource> sources{{Kind::Missing}, {Kind::Added}};
  const auto add = [&](KeySource source) {
    for (const auto& [keys, values] : {std::pair{true, true}, {true, false}, {false, true}}) {
      source.keys = keys;
      source.values = values;
      sources.push_back(source);
    }
  };
  add({Kind::Zeroed});
  for (const reference::Node* layer : other_layers(suspect, is_quick ? 8 : 2))
    add({.kind = Kind::Replaced, .layer = layer});
  const size_t sequences = sequences_up_to(timeline, row).size();
  for (size_t on = 1; on < sequences; ++on) {
    sources.push_back({.kind = Kind::Added, .sequences_on = on});
    add({.kind = Kind::Replaced, .sequences_on = on});
  }
  for (const Shuffle& shuffle : is_quick ? shuffles() : shuffles().first(0))
    add({.kind = Kind::Replaced, .shuffle = &shuffle});
  const std::set<ptrdiff_t> shifts =
      is_quick ? shifts_within(timeline.longest(), 128) : std::set<ptrdiff_t>{-1, 1};
  std::vector<ptrdiff_t> by_size(shifts.begin(), shifts.end());
  std::ranges::stable_sort(by_size, {}, [](ptrdiff_t shift) { return std::abs(shift); });
  for (const ptrdiff_t shift : by_size) {
    for (size_t on = 0; on < sequences; ++on)
      add({.kind = Kind::Replaced, .shift = shift, .sequences_on = on});
  }
  return sources;
}

// Of those that a search may look at.
std::vector<size_t> wrong_rows(const Suspect& suspect) {
  std::vector<size_t> rows;
  for (size_t row = suspect.noise.rows.begin; row < suspect.noise.rows.end; ++row) {
    bool is_wrong = false;
    for (size_t i = 0; i < suspect.noise.cols; ++i) {
      is_wrong |= suspect.noise[row][i] != not_judged &&
                  std::abs(suspect.actual[row][i] - suspect.exact[row][i]) >
                      noise_limit * suspect.noise[row][i];
    }
    if (is_wrong) rows.push_back(row);
  }
  return rows;
}

// Every rule that gives this range in this row.
std::vector<KeyRule> rules_for(const KeySource& source, const SlotsOfRow& slots, RowRange range) {
  const auto end_at = [&](size_t kind, size_t slot) {
    const auto from = static_cast<RangeEnd::From>(kind);
    return RangeEnd{from, static_cast<ptrdiff_t>(slot) - slots.place_of(from)};
  };
  std::vector<KeyRule> rules;
  for (size_t first = 0; first < RangeEnd::kinds; ++first) {
    for (size_t end = 0; end < RangeEnd::kinds; ++end)
      rules.push_back({source, end_at(first, range.begin), end_at(end, range.end)});
  }
  for (size_t i = 0, count = rules.size(); i < count; ++i) {
    rules.push_back(KeyRule(rules[i]));
    rules.back().is_only_in_cache = true;
  }
  return rules;
}

// One row cannot place an end among keys that it hardly attends to, but several can.
double refine(KeyRule& rule, const std::vector<KeySums>& rows) {
  constexpr ptrdiff_t reach = 16;
  const auto misfit_of = [&] {
    double misfit = 0;
    for (const KeySums& sums : rows) misfit += sums.misfit(sums.slots().range_of(rule));
    return misfit;
  };
  double best = misfit_of();
  for (RangeEnd* end : {&rule.first, &rule.end, &rule.first}) {
    ptrdiff_t kept = end->offset;
    const ptrdiff_t start = kept;
    for (end->offset = start - reach; end->offset <= start + reach; ++end->offset) {
      if (const double misfit = misfit_of(); misfit < best)
        std::tie(best, kept) = std::pair(misfit, end->offset);
    }
    end->offset = kept;
  }
  return best;
}

struct Found {
  KeySource source;
  RangeFit fit;
};

void keep_best(std::vector<Found>& found, size_t count) {
  std::erase_if(found, [](const Found& one) { return !std::isfinite(one.fit.misfit); });
  std::ranges::stable_sort(found, {}, [](const Found& one) { return one.fit.misfit; });
  found.resize(std::min(found.size(), count));
}

void search_recorded(Suspect& suspect) {
  constexpr size_t most_rules = 128;
  const std::vector<size_t> rows = wrong_rows(suspect);
  if (rows.empty()) return;
  AttentionInputs inputs(suspect);
  std::vector<Found> found;
  for (const KeySource& source : sources_for(suspect, rows.back())) {
    const KeySums sums(suspect, inputs, source, rows.back());
    constexpr size_t points = 256;
    const size_t slots = sums.slots().size();
    found.push_back(
        {source, best_range(slots, points, [&](RowRange range) { return sums.misfit(range); })});
    if (!suspect.charge(
            static_cast<double>(sums.width() * (8 * slots + 16 * std::min(slots, points)))))
      break;
  }
  keep_best(found, 6);
  // Of rules that these rows cannot tell apart, one whose ends need no offset is the likeliest.
  std::multimap<std::pair<double, ptrdiff_t>, KeyRule> rules;
  for (const auto& [source, fit] : found) {
    constexpr size_t most_rows = 6;
    std::vector<KeySums> sums;
    for (size_t i = 0; i < rows.size(); i += (rows.size() + most_rows - 1) / most_rows)
      sums.emplace_back(suspect, inputs, source, rows[rows.size() - 1 - i]);
    for (KeyRule rule : rules_for(source, sums.front().slots(), fit.range)) {
      if (const double misfit = refine(rule, sums); std::isfinite(misfit))
        rules.emplace(
            std::pair(std::round(misfit), std::abs(rule.first.offset) + std::abs(rule.end.offset)),
            rule);
    }
  }
  for (const auto& [rank, rule] : rules) {
    if (suspect.found.size() < most_rules && rank.first < 2 * rules.begin()->first.first + 50)
      suspect.add(rule.as_hypothesis(suspect, rows.back()));
  }
}

// Within a span, each range that is tried costs the rest of that span.
void search_hidden(Suspect& suspect) {
  constexpr size_t points = 4;
  const size_t row = suspect.worst_row;
  std::vector<Found> found;
  for (const KeySource& source : sources_for(suspect, row)) {
    const SlotsOfRow slots(suspect.node, suspect.timeline, source, row);
    const auto misfit_of = [&](RowRange range) {
      const KeyRule fixed = rules_for(source, slots, range).front();
      return suspect.misfit_under(fixed.as_hypothesis(suspect, row));
    };
    found.push_back({source, best_range(slots.size(), points, misfit_of)});
  }
  keep_best(found, 3);
  for (const auto& [source, fit] : found) {
    for (const KeyRule& rule :
         rules_for(source, SlotsOfRow(suspect.node, suspect.timeline, source, row), fit.range))
      suspect.add(rule.as_hypothesis(suspect, row));
  }
}

}  // namespace

void in_keys(Suspect& suspect) {
  if (!is_causal_attention(suspect.node)) return;
  if (suspect.is_the_failing_site()) return search_recorded(suspect);
  search_hidden(suspect);
}

}  // namespace lockstep::generators
